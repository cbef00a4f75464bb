/** Connects the parts of the page. */

import {newChat} from "./chat.js";
import {addToDraft, draftOf, setUpComposer} from "./composer.js";
import {answerAgain, change, current, open, remove, render, send, startNewChat, stop, stopAll} from "./conversation.js";
import {$} from "./dom.js";
import {setUpFollowing} from "./follow.js";
import {loadModels, setUpModels} from "./models.js";
import {dismiss, notify} from "./notices.js";
import {askForKey, setUpSettings} from "./settings.js";
import {setUpSidebar} from "./sidebar.js";
import {store} from "./store.js";
import {setUpTranscript} from "./transcript.js";

/** Lists the models, and resolves to the error if that fails. */
async function connect() {
  dismiss("request");
  try {
    await loadModels();
    render();
  } catch (error) {
    notify("request", error.message, {isError: true, actions: error.code === "key" ? {} : {"Try again": connect}});
    return error;
  }
}

function openAddress(address) {
  open(store.chats.get(new URL(address).hash.slice(1)) ?? newChat());
}

await store.open();

setUpSettings({onChange: render, onNewKey: connect});
setUpModels({onPick: model => change({model})});
setUpSidebar({onDelete: remove});
setUpTranscript({onAgain: answerAgain, onRestore: () => change({start: 0})});
setUpComposer({onSend: send, onStop: () => stop(current)});
setUpFollowing();
$("new-chat").onclick = startNewChat;

store.addEventListener("change", render);
store.addEventListener("copied", ({detail: {chat, original}}) => {
  addToDraft(chat, draftOf(original));
  notify("tabs", `Another tab changed this chat too. Both versions are kept, and this tab's is “${chat.title}”.`);
});
store.addEventListener("deleted", ({detail: {chat}}) => {
  if (chat !== current) return;
  open(newChat());
  const restore = () => {
    store.save(chat);
    open(chat);
  };
  notify("tabs", `“${chat.title}” was deleted in another tab.`, {actions: {Restore: restore}});
});

addEventListener("hashchange", event => openAddress(event.newURL));
addEventListener("pagehide", stopAll);
addEventListener("beforeunload", event => {
  if (store.hasUnsaved) event.preventDefault();
});

openAddress(location.href);
if ((await connect())?.code === "key") askForKey();
