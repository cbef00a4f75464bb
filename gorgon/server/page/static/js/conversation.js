/**
 * The open chat, and asking in it. A chat only ever holds questions that have an answer: one that fails or is stopped
 * before its first token goes back to the composer.
 */

import {countTokens} from "./api.js";
import {newChat, titleFor} from "./chat.js";
import {addToDraft, clearDraft, draftOf, focusComposer, showComposer} from "./composer.js";
import {announce} from "./dom.js";
import {follow} from "./follow.js";
import {modelFor, showModels} from "./models.js";
import {dismiss, notify} from "./notices.js";
import {askForKey, checkSettings, requestOptions, systemPrompt} from "./settings.js";
import {showSidebar} from "./sidebar.js";
import {store} from "./store.js";
import {lastAnswerText, showTranscript} from "./transcript.js";
import {TOO_LONG, Turn} from "./turn.js";

export let current = newChat();
const running = new Map();  // each chat that is being answered, to its turn and the function that settles it

export function render() {
  const address = current.messages.length ? `#${current.id}` : "";
  if (location.hash !== address) history.replaceState(null, "", address || location.pathname);
  document.title = current.messages.length ? `${current.title} · Gorgon` : "Gorgon";
  showSidebar(current);
  showModels(current);
  showComposer(current, running.has(current));
  showTranscript(current, running.get(current)?.turn);
}

export function open(chat) {
  if (chat !== current) dismiss("request");
  current = chat;
  render();
  follow();
}

export function startNewChat() {
  if (current.messages.length) history.pushState(null, "", location.pathname);
  open(newChat());
  focusComposer();
}

/** Changes fields of the open chat. */
export function change(fields) {
  Object.assign(current, fields);
  if (current.messages.length && !running.has(current)) store.save(current);
  render();
}

export function remove(chat) {
  clearDraft(chat);
  stop(chat);
  store.remove(chat.id);
  if (chat === current) open(newChat());
}

export function send(makesRoom = false) {
  const chat = current;
  const question = draftOf(chat);
  if (running.has(chat) || !(question.content.trim() || question.images) || !checkSettings()) return;
  clearDraft(chat);
  if (!chat.messages.length) chat.title = titleFor(question.content) || "An image";
  chat.messages.push(question);
  const takeBack = () => {
    const typedSince = draftOf(chat);
    clearDraft(chat);
    chat.messages.pop();
    addToDraft(chat, typedSince);
    addToDraft(chat, question);
  };
  answer(chat, {makesRoom, takeBack, retry: send});
}

export function answerAgain(makesRoom = false) {
  const chat = current;
  if (running.has(chat) || !checkSettings()) return;
  const previous = chat.messages.pop();
  answer(chat, {makesRoom, takeBack: () => chat.messages.push(previous), retry: answerAgain});
}

export function stop(chat) {
  running.get(chat)?.turn.stop();
  running.get(chat)?.settle();
}

export function stopAll() {
  for (const chat of running.keys()) stop(chat);
}

/**
 * Answers the question that ends a chat. If no token comes, `takeBack` undoes the caller's change, and `retry` can make
 * it again.
 */
async function answer(chat, {makesRoom, takeBack, retry}) {
  const start = chat.start;
  const question = chat.messages.at(-1);
  const turn = new Turn(chat);
  // Stopping calls this at once, since a page that is closing runs nothing later.
  const settle = () => {
    if (running.get(chat)?.turn !== turn) return;
    running.delete(chat);
    store.writing.delete(chat);
    if (!turn.startedAt) {
      chat.messages.pop();
      chat.start = start;
      takeBack();
    }
    if (chat.messages.length) store.save(chat);
    else store.remove(chat.id);
    render();
  };

  chat.updated = Date.now();
  running.set(chat, {turn, settle});
  store.writing.add(chat);
  store.chats.set(chat.id, chat);
  dismiss("request");
  open(chat);
  focusComposer();
  announce("Waiting for the answer");

  const error = await turn.run({system: systemPrompt(), options: requestOptions(), makesRoom});
  const hasEarlierTurns = chat.messages.length - chat.start > 2;
  settle();
  if (error?.code === TOO_LONG) {
    if (hasEarlierTurns && await fitsAlone(question, turn.answer.model)) reportFull(chat, retry);
    else report(chat, `This message is too long, even by itself. ${error.message}`);
  } else if (error?.code === "key") {
    report(chat, error.message);
    askForKey();
  } else if (error) {
    report(chat, error.message, {"Try again": turn.startedAt ? answerAgain : retry});
  } else if (turn.answer.end === "full") {
    reportFull(chat, hasEarlierTurns && answerAgain);
  } else if (chat === current) {
    announce(turn.answer.end === "stopped" ? "Stopped" : lastAnswerText());
  }
}

function fitsAlone(question, model) {
  // If the count fails, making room will show whether it fits.
  return countTokens(model, question).then(count => count < modelFor(model).max_model_len, () => true);
}

/** Offers the ways on from a full chat. `retry` is given if it has earlier turns to leave out. */
function reportFull(chat, retry) {
  const actions = retry ? {"Leave out the oldest messages": () => retry(true)} : {};
  actions["Go on in a new chat"] = () => {
    const draft = draftOf(chat);
    clearDraft(chat);
    startNewChat();
    addToDraft(current, draft);
    change({model: chat.model});
  };
  report(chat, "This chat is full: it has outgrown the model's context.", actions);
}

/** Shows an error about a chat, which the user may have left since. Its actions return to that chat first. */
function report(chat, text, actions = {}) {
  const inChat = ([label, act]) => [label, () => {
    open(chat);
    act();
  }];
  const place = chat === current ? "" : `In “${chat.title}”: `;
  notify("request", place + text, {isError: true, actions: Object.fromEntries(Object.entries(actions).map(inChat))});
}
