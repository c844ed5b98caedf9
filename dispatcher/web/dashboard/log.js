// Shows one stream of an attempt. It polls for pages and keeps no request open, since a browser
// allows only six connections to a host, for all its tabs together.

import { download, get, isFinal } from "./api.js";
import { h, show } from "./dom.js";
import { size } from "./format.js";
import { LogText } from "./log-text.js";
import { reportFailure, sentence } from "./parts.js";

const POLL = 1000;
/** The bytes that are kept while the view follows the end of the log. */
const KEPT_WHILE_FOLLOWING = 256 * 1024;
/** The new bytes after which polling waits for a reader who has scrolled up. */
const MOST_UNREAD = 1024 * 1024;

/** Return an element that follows a log for as long as it is on the page. */
export function logView(job, attempt, stream, rank) {
  const key = `${job}/${attempt}/${rank}/${stream}`;
  const element = h("div.log-view", { "data-own": true, "data-key": key });
  const view = new LogView(element, `jobs/${job}/logs`, { attempt, rank, stream });
  // A refresh keeps the existing element and discards this one, which then does nothing.
  setTimeout(() => view.follow());
  return element;
}

class LogView {
  #element;
  #path;
  #query;
  #text = null;
  #hasEnded = false;
  #problem = null;
  #unread = 0;
  #isLoadingEarlier = false;
  #shown = new Text();
  #pane;
  #note = h("span.quiet");
  #earlier;
  #save;

  constructor(element, path, query) {
    this.#element = element;
    this.#path = path;
    this.#query = query;
    const { stream } = query;
    const button = (text, label, work) => {
      const onclick = () => reportFailure(work);
      return h("button", { type: "button", "aria-label": label, onclick }, text);
    };
    this.#pane = h("pre.log", { tabindex: 0, role: "log", "aria-label": stream }, this.#shown);
    this.#earlier = button("Show earlier", `Show earlier ${stream}`, () => this.#showEarlier());
    this.#earlier.hidden = true;
    this.#save = button("Download", `Download ${stream}`, () => download(`${path}/link`, query));
    const bar = h("div.log-bar", h("h3", stream), this.#note, this.#earlier, this.#save);
    element.append(bar, this.#pane);
  }

  /** Poll until the log has ended or the element has left the page. */
  async follow() {
    while (this.#element.isConnected && !this.#hasEnded) {
      let isBehind = false;
      if (this.#isAtEnd()) this.#unread = 0;
      if (!document.hidden && this.#unread < MOST_UNREAD) {
        try {
          isBehind = await this.#poll();
        } catch (error) {
          if (isFinal(error)) {
            this.#problem = error.message;
            this.#hasEnded = true;
            this.#drawBar();
          }
        }
      }
      await new Promise((resolve) => setTimeout(resolve, isBehind ? POLL / 10 : POLL));
    }
  }

  /** Fetch and show the next page, and return whether the log has more. */
  async #poll() {
    let page = await this.#getPage({ offset: this.#text?.end });
    const isFarBehind = this.#text && page.size - this.#text.end > KEPT_WHILE_FOLLOWING;
    if (isFarBehind && this.#isAtEnd()) {
      page = await this.#getPage({});
      this.#text = null;
    }
    const wasAtEnd = this.#isAtEnd();
    this.#text ??= new LogText(page.offset);
    this.#text.append(page);
    this.#unread += page.bytes.length;
    const isBehind = page.bytes.length > 0 && this.#text.end < page.size;
    this.#hasEnded = page.ended && !isBehind;
    if (page.bytes.length) {
      if (wasAtEnd) this.#text.keepLast(KEPT_WHILE_FOLLOWING);
      this.#drawText();
      if (wasAtEnd) this.#pane.scrollTop = this.#pane.scrollHeight;
    }
    this.#drawBar();
    return isBehind;
  }

  async #showEarlier() {
    if (this.#isLoadingEarlier) return;
    this.#isLoadingEarlier = true;
    try {
      const before = this.#text.start;
      const page = await this.#getPage({ before });
      if (before !== this.#text.start) return; // The view has moved on meanwhile.
      this.#text.prepend(page);
      const heightBefore = this.#pane.scrollHeight;
      this.#drawText();
      // Put the last of the new lines in view, just above what used to be the first line.
      const added = this.#pane.scrollHeight - heightBefore;
      this.#pane.scrollTop = added - this.#pane.clientHeight * 0.8;
      if (this.#text.start === 0) this.#pane.focus({ preventScroll: true }); // The button goes.
      this.#drawBar();
    } finally {
      this.#isLoadingEarlier = false;
    }
  }

  async #getPage(position) {
    const page = await get(`${this.#path}/page`, { ...this.#query, ...position });
    const bytes = Uint8Array.from(atob(page.data), (character) => character.charCodeAt(0));
    return { ...page, bytes };
  }

  #isAtEnd() {
    const { scrollHeight, scrollTop, clientHeight } = this.#pane;
    return scrollHeight - scrollTop - clientHeight < 8;
  }

  #drawText() {
    const text = this.#text.toString();
    // Appending keeps the reader's selection.
    if (text.startsWith(this.#shown.data)) this.#shown.appendData(text.slice(this.#shown.length));
    else this.#shown.data = text;
  }

  #drawBar() {
    this.#earlier.hidden = Boolean(this.#problem) || this.#text.start === 0;
    this.#save.hidden = Boolean(this.#problem);
    show(this.#note, sentence(this.#problem ?? this.#describe()));
  }

  #describe() {
    if (this.#text.start > 0) return `The first ${size(this.#text.start)} are not shown.`;
    if (this.#text.end > 0) return null;
    return this.#hasEnded ? "Nothing was written." : "Nothing so far.";
  }
}
