/** The list of chats, and what it says when they cannot be saved or read. */

import {$, fromTemplate, patch} from "./dom.js";
import {dismiss, notify} from "./notices.js";
import {store} from "./store.js";
import {countChats, exportAll, exportMarkdown, importChats} from "./transfer.js";

// What has been said, so that a notice is not repeated at every change.
let reportedFailure;
let reportedUnreadable = 0;

export function setUpSidebar({onDelete}) {
  $("chats").onclick = async ({target}) => {
    const chat = store.chats.get(target.closest("li")?.dataset.id);
    if (target.closest("a")) closeSidebar();
    switch (target.closest("button")?.value) {
      case "rename":
        return rename(chat);
      case "export":
        return exportMarkdown(chat);
      case "delete":
        if (await mayDelete(`“${chat.title}”`)) onDelete(chat);
    }
  };
  $("export-all").onclick = exportAll;
  $("import").onclick = () => $("import-file").click();
  $("import-file").onchange = ({target}) => {
    closeSidebar();
    importChats(target.files[0]);
    target.value = "";  // so that the same file can be chosen again
  };
}

export function showSidebar(current) {
  const chats = [...store.chats.values()].sort((first, second) => second.updated - first.updated);
  patch($("chats"), chats.map(chat => row(chat, chat === current)));
  reportFailure();
  reportUnreadable();
}

function row(chat, isCurrent) {
  const node = fromTemplate("chat-row");
  const link = node.querySelector("a");
  node.dataset.id = chat.id;
  link.href = `#${chat.id}`;
  link.textContent = chat.title;
  link.title = chat.title;
  link.ariaCurrent = isCurrent ? "page" : null;
  link.classList.toggle("writing", store.writing.has(chat));
  for (const button of node.querySelectorAll("button")) button.ariaLabel = `${button.title} ${chat.title}`;
  return node;
}

function closeSidebar() {
  $("sidebar").togglePopover(false);
}

async function rename(chat) {
  const field = $("rename").querySelector("input");
  field.value = chat.title;
  field.select();
  if (!await agreed($("rename"))) return;
  chat.title = field.value.trim();
  store.save(chat);
}

function mayDelete(what) {
  $("delete").querySelector("strong").textContent = what;
  return agreed($("delete"));
}

/** Opens a modal dialog, and resolves to whether the user agreed. */
async function agreed(dialog) {
  const wasOpen = $("sidebar").matches(":popover-open");  // a modal dialog closes popovers
  dialog.returnValue = "";
  dialog.showModal();
  await new Promise(resolve => dialog.addEventListener("close", resolve, {once: true}));
  $("sidebar").togglePopover(wasOpen);
  return dialog.returnValue === "yes";
}

function reportFailure() {
  const failure = store.failure?.name;
  if (failure === reportedFailure) return;
  reportedFailure = failure;
  if (!failure) return dismiss("storage");
  const text = failure === "QuotaExceededError"
    ? "Chats are not being saved, because this browser's storage is full. Export them, or delete some."
    : `Chats are not being saved, because this browser's storage is blocked or broken (${failure}). `
      + "Export them before you leave.";
  notify("storage", text, {isError: true, actions: {"Export all": exportAll}});
}

function reportUnreadable() {
  const count = store.unreadable.size;
  if (count === reportedUnreadable) return;
  reportedUnreadable = count;
  if (!count) return dismiss("unreadable");
  const discard = async () => {
    if (!await mayDelete(`${countChats(count)} that cannot be read`)) return;
    for (const id of [...store.unreadable.keys()]) store.remove(id);
  };
  const text = `Could not read ${countChats(count)}, damaged or saved by a later release. `
    + "The data is kept, and exports include it.";
  notify("unreadable", text, {isError: true, actions: {"Export all": exportAll, "Delete the data": discard}});
}
