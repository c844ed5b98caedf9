// Holds a stretch of a log as bytes, and turns it into the text that a terminal would show.

import { number } from "./format.js";

const ESCAPES = /\x1b\[[0-9;?]*[A-Za-z]/g;
const NEWLINE = 10;

/** The bytes of a log from `start` to `end`. There may be gaps, where the daemon cut the log. */
export class LogText {
  #pages = [];

  constructor(offset) {
    this.start = offset;
    this.end = offset;
  }

  /** Add a page, which is {offset, bytes}, at the end. */
  append({ offset, bytes }) {
    if (!bytes.length) return;
    this.#pages.push({ offset, bytes });
    this.end = offset + bytes.length;
  }

  /** Add a page at the start. */
  prepend({ offset, bytes }) {
    if (bytes.length) this.#pages.unshift({ offset, bytes });
    this.start = offset;
  }

  /** Drop the oldest pages while at least `length` bytes remain, and then any part of a line. */
  keepLast(length) {
    const firstKept = this.#pages.findLastIndex((page) => this.end - page.offset >= length);
    if (firstKept <= 0) return;
    const [{ offset, bytes }, ...rest] = this.#pages.slice(firstKept);
    const partialLine = bytes.indexOf(NEWLINE) + 1;
    this.start = offset + partialLine;
    this.#pages = [{ offset: this.start, bytes: bytes.subarray(partialLine) }, ...rest];
  }

  toString() {
    const decoder = new TextDecoder();
    let text = "";
    let expected = this.start;
    for (const { offset, bytes } of this.#pages) {
      if (offset > expected) {
        text += `${decoder.decode()}\n[dispatcher: ${number(offset - expected)} bytes left out]\n`;
      }
      text += decoder.decode(bytes, { stream: true }); // A character may span two pages.
      expected = offset + bytes.length;
    }
    return text.replace(ESCAPES, "").split("\n").map(lastDrawn).join("\n");
  }
}

/** Return the last version of a line that a progress bar has redrawn with carriage returns. */
function lastDrawn(line) {
  return line.slice(line.lastIndexOf("\r", line.length - 2) + 1);
}
