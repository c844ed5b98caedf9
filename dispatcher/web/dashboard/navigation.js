// Keeps the reader's place. Pages are drawn after their data arrives, which is too late for the
// browser's own scroll restoration.
//
// Each entry of the tab's history has a state {id, origin}. On a job's page, `origin` is the entry
// of the page from which the job was opened. Session storage maps ids to the places that were left.

const PLACES_KEY = "places";
const MOST_PLACES = 100;

let current; // The entry that the address bar shows, as {id, hash, origin}.
let isDrawn = false;
let returningTo; // The id of the entry whose place the link back is about to take.
let opensAtTop = false;

const opensElsewhere = (event) => event.ctrlKey || event.metaKey || event.shiftKey;
const isJobPage = (hash) => /^#\/?jobs\/[^?]/.test(hash);

const readPlaces = () => JSON.parse(sessionStorage.getItem(PLACES_KEY)) ?? [];

function savePlace() {
  if (!isDrawn) return;
  const others = readPlaces().filter((place) => place.id !== current.id);
  const place = { id: current.id, scroll: scrollY, leftFor: location.hash };
  sessionStorage.setItem(PLACES_KEY, JSON.stringify([...others, place].slice(-MOST_PLACES)));
}

/** Save the place if the address has changed since the last call, and return whether it has. */
export function noteNavigation() {
  if (current && current.id === history.state?.id && current.hash === location.hash) return false;
  savePlace();
  if (!history.state?.id) {
    const id = returningTo ?? `${Date.now()}-${Math.random()}`;
    history.replaceState({ id, origin: originOfNewEntry() }, "");
  }
  current = { ...history.state, hash: location.hash };
  isDrawn = false;
  returningTo = undefined;
  return true;
}

function originOfNewEntry() {
  if (!current || !isJobPage(location.hash)) return null;
  return isJobPage(current.hash) ? current.origin : { id: current.id, hash: current.hash };
}

/** On the first drawing of an entry that was left before, restore its scroll position and focus. */
export function restorePlace() {
  if (isDrawn) return;
  isDrawn = true;
  if (opensAtTop) scrollTo(0, 0);
  opensAtTop = false;
  const place = readPlaces().find(({ id }) => id === current.id);
  if (!place) return;
  const links = [...document.querySelectorAll("main a")];
  links.find((link) => link.hash === place.leftFor)?.focus({ preventScroll: true });
  scrollTo(0, place.scroll);
}

/**
 * Handle a click on a link to another page of a listing, which then opens at its top. After a key,
 * whose `detail` is 0, the focused link stays in view instead.
 */
export function turnPage(event) {
  opensAtTop = event.detail > 0 && !opensElsewhere(event);
}

/** Return the attributes of a link back to the page from which this job was opened, or null. */
export function wayBack() {
  const origin = current.origin;
  if (!origin) return null;
  function onclick(event) {
    if (!opensElsewhere(event)) returningTo = origin.id;
  }
  return { href: origin.hash || "#/", onclick };
}

history.scrollRestoration = "manual";
addEventListener("pagehide", savePlace);
