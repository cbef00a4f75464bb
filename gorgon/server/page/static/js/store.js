/**
 * The chats, in memory and in IndexedDB. A chat that cannot be written stays in memory, and a record that cannot be
 * read stays on disk. Every write gives a chat a new revision, by which a tab sees that another has written first.
 */

import {asCopy, isChat, randomId} from "./chat.js";
import {NAMESPACE} from "./preferences.js";

const TABLE = "chats";

/** Emits "change" after anything, and "copied" or "deleted" for what another tab causes. */
class Store extends EventTarget {
  chats = new Map();  // by id
  unreadable = new Map();  // records that are damaged or from a later release, by key
  writing = new Set();  // chats with an answer under way, which another tab's version must not replace
  failure = null;  // why chats are not being saved
  #unsaved = new Map();  // each chat with changes that are not on disk, to the revision that will hold them
  #database = null;
  #queue = Promise.resolve();
  #tabs = new BroadcastChannel(NAMESPACE);

  get hasUnsaved() {
    return this.#unsaved.size > 0;
  }

  open() {
    this.#tabs.onmessage = ({data: id}) => this.#enqueue(() => this.#reload(id));
    return this.#enqueue(async () => {
      for (const record of await result((await this.#table("readonly")).getAll())) this.#take(record);
    });
  }

  save(...chats) {
    for (const chat of chats) {
      this.chats.set(chat.id, chat);
      this.#unsaved.set(chat, randomId());
    }
    return this.#enqueue(() => this.#flush());
  }

  remove(id) {
    this.#unsaved.delete(this.chats.get(id));
    this.chats.delete(id);
    this.unreadable.delete(id);
    return this.#enqueue(async () => {
      const table = await this.#table("readwrite");
      table.delete(id);
      await committed(table.transaction);
      this.#tabs.postMessage(id);
      await this.#flush();  // there may be room now
    });
  }

  /** Runs one task at a time, so that each sees the revisions that the last has written. */
  #enqueue(task) {
    const fail = error => {
      this.failure = error;
    };
    this.#queue = this.#queue.then(task).catch(fail).then(() => this.#emit("change"));
    return this.#queue;
  }

  async #table(mode) {
    if (!this.#database) {
      const request = indexedDB.open(NAMESPACE);
      request.onupgradeneeded = () => request.result.createObjectStore(TABLE, {keyPath: "id"});
      this.#database = await result(request);
      // The browser closes it when the user clears the site's data.
      this.#database.onclose = () => {
        this.#database = null;
      };
    }
    return this.#database.transaction(TABLE, mode).objectStore(TABLE);
  }

  /** Writes every unsaved chat. One that does not fit holds up no other. */
  async #flush() {
    let failure = null;
    for (const [chat, revision] of this.#unsaved) {
      try {
        await this.#write(chat, revision);
        if (this.#unsaved.get(chat) === revision) this.#unsaved.delete(chat);
      } catch (error) {
        failure = error;
      }
    }
    this.failure = failure;
  }

  /** If another tab has changed the chat since this one read it, both are kept, and this one becomes a copy. */
  async #write(chat, revision) {
    const table = await this.#table("readwrite");
    const stored = await result(table.get(chat.id));
    const clashes = stored && stored.revision !== chat.revision;
    const changes = {...(clashes && asCopy(chat)), revision};
    table.put({...chat, ...changes});
    await committed(table.transaction);
    Object.assign(chat, changes);
    this.#tabs.postMessage(chat.id);
    if (clashes) {
      this.chats.delete(stored.id);
      this.chats.set(chat.id, chat);
      this.#take(stored);
      this.#emit("copied", {chat, original: stored});
    }
  }

  async #reload(id) {
    const record = await result((await this.#table("readonly")).get(id));
    const chat = this.chats.get(id);
    if (this.#unsaved.has(chat) || this.writing.has(chat)) return;
    if (record) return this.#take(record);
    this.chats.delete(id);
    this.unreadable.delete(id);
    if (chat) this.#emit("deleted", {chat});
  }

  #take(record) {
    if (isChat(record)) this.chats.set(record.id, Object.assign(this.chats.get(record.id) ?? {}, record));
    else this.unreadable.set(record.id, record);
  }

  #emit(type, detail) {
    this.dispatchEvent(new CustomEvent(type, {detail}));
  }
}

function result(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

function committed(transaction) {
  return new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });
}

export const store = new Store();
