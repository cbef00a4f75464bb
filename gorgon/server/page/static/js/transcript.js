/** Shows the messages of a chat, which are exactly those that the next request sends, unless they are above the cut. */

import {AnswerView} from "./answer_view.js";
import {isSame} from "./chat.js";
import {copy} from "./clipboard.js";
import {$, element} from "./dom.js";
import {stopFollowing} from "./follow.js";
import {thumbnail} from "./images.js";
import {coloursDrafts, systemPrompt} from "./settings.js";

const list = $("messages");
const restore = element("button", {className: "quiet", value: "restore"}, "Send them again");
const cut = element("p", {id: "cut"}, "The messages above are no longer sent to the model. ", restore);
const views = [];
let frame = null;

export function setUpTranscript({onAgain, onRestore}) {
  list.onclick = ({target}) => {
    // Unfolding finished thoughts must not scroll their start out of view.
    if (target.matches("[aria-busy=false] summary")) stopFollowing();
    switch (target.closest("button")?.value) {
      case "copy-code":
        return copy(target.closest(".code").querySelector("code").textContent, target);
      case "copy":
        return copy(views.find(view => view.node.contains(target)).message.content, target);
      case "again":
        return onAgain();
      case "restore":
        return onRestore();
    }
  };
}

/** `turn` is given while the chat's last answer is being written. */
export function showTranscript(chat, turn) {
  document.body.classList.toggle("coloured", coloursDrafts());
  $("system-prompt").textContent = systemPrompt();

  // What another tab has saved comes as new objects, most of them equal to the old.
  const matches = (shown, message) => shown === message || (message !== turn?.answer && isSame(shown, message));
  const stale = views.findIndex((view, index) => !matches(view.message, chat.messages[index]));
  if (stale >= 0) views.splice(stale).forEach(view => view.node.remove());
  chat.messages.forEach((message, index) => {
    if (!views[index]) {
      views[index] = message.role === "user" ? questionView(message) : new AnswerView(message);
      list.append(views[index].node);
    }
    views[index].message = message;
    views[index].update?.(message === turn?.answer ? turn : undefined);
  });

  if (!chat.start) cut.remove();
  else if (cut.nextSibling !== views[chat.start].node) views[chat.start].node.before(cut);

  cancelAnimationFrame(frame);
  if (turn) animate(views.at(-1), turn);
}

/** Returns the last answer as it reads, without Markdown's marks. */
export function lastAnswerText() {
  return views.at(-1).node.querySelector(".content").innerText;
}

function animate(view, turn) {
  frame = requestAnimationFrame(() => {
    view.update(turn);
    animate(view, turn);
  });
}

function questionView(message) {
  const images = message.images ? [element("div", {className: "images"}, ...message.images.map(thumbnail))] : [];
  const properties = {className: "user", dir: "auto", ariaLabel: "You asked"};
  return {message, node: element("article", properties, ...images, message.content)};
}
