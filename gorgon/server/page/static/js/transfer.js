/** Exports chats to files, and imports them. */

import {VERSION, asCopy, isChat, isSame} from "./chat.js";
import {element} from "./dom.js";
import {notify} from "./notices.js";
import {store} from "./store.js";

const DOWNLOAD_MS = 60_000;  // how long a file stays ready for the browser to save

export function exportMarkdown(chat) {
  const sections = chat.messages.map(({role, model, content, images = [], reasoning_content: thoughts}) => {
    const heading = role === "user" ? "You" : model || "The model";
    const pictures = images.map(url => `![An attached image](${url})`);
    return [`## ${heading}`, thoughts?.replace(/^/gm, "> "), ...pictures, content].filter(Boolean).join("\n\n");
  });
  // The browser replaces what a file's name cannot hold.
  download(`${chat.title}.md`, "text/markdown", `${[`# ${chat.title}`, ...sections].join("\n\n")}\n`);
}

/** Exports every chat, including those that could not be saved or read. */
export function exportAll() {
  const chats = [...store.chats.values(), ...store.unreadable.values()];
  download("gorgon-chats.json", "application/json", JSON.stringify({version: VERSION, chats}));
}

/** Adds the chats of a file from `exportAll`. One that differs from the chat with its id is added as a copy. */
export async function importChats(file) {
  const fail = text => notify("import", text, {isError: true});
  const exported = await file.text().then(JSON.parse).catch(() => null);
  if (exported?.version > VERSION) return fail(`${file.name} is from a later release. Upgrade Gorgon to import it.`);
  if (!Array.isArray(exported?.chats)) return fail(`${file.name} holds no chats. Choose a file from “Export all”.`);

  const readable = exported.chats.filter(isChat);
  const fresh = readable.filter(chat => !isSame(chat.messages, store.chats.get(chat.id)?.messages));
  const isTaken = id => store.chats.has(id) || store.unreadable.has(id);
  await store.save(...fresh.map(chat => isTaken(chat.id) ? {...chat, ...asCopy(chat)} : chat));

  const known = readable.length - fresh.length;
  const unreadable = exported.chats.length - readable.length;
  const report = [
    `Imported ${countChats(fresh.length)}.`,
    known && `Skipped ${countChats(known)} that you already have.`,
    unreadable && `Could not read ${countChats(unreadable)}.`,
  ];
  notify("import", report.filter(Boolean).join(" "), {isError: unreadable > 0});
}

export function countChats(count) {
  return `${count} ${count === 1 ? "chat" : "chats"}`;
}

function download(name, type, text) {
  const href = URL.createObjectURL(new Blob([text], {type}));
  element("a", {href, download: name}).click();
  setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_MS);
}
