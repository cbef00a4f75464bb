/** Settings and unsent drafts. Each is a plain string under its own key, so tabs never overwrite each other's. */

import {notify} from "./notices.js";

/** Servers behind one proxy share an origin, so stored names include the page's path. */
export const NAMESPACE = `gorgon:${new URL(".", location).pathname}`;
const PREFIX = `${NAMESPACE}:v1:`;

class Preferences {
  #area;  // a name, since a browser that blocks storage throws at its mere mention
  #unsaved = new Map();

  constructor(area) {
    this.#area = area;
  }

  get(name) {
    try {
      return this.#unsaved.get(name) ?? window[this.#area].getItem(PREFIX + name) ?? "";
    } catch {
      return "";
    }
  }

  set(name, value) {
    try {
      if (value) window[this.#area].setItem(PREFIX + name, value);
      else window[this.#area].removeItem(PREFIX + name);
      this.#unsaved.delete(name);
    } catch {
      if (!this.#unsaved.size) {
        notify("preferences", "This browser's storage is full or blocked, so drafts and settings will not outlast "
          + "this tab.", {isError: true});
      }
      this.#unsaved.set(name, value);
    }
  }
}

export const preferences = new Preferences("localStorage");
/** These end with the tab, because the next program to use this port could read whatever lasts. */
export const secrets = new Preferences("sessionStorage");
