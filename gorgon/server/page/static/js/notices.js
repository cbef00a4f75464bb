/** Errors and other notices. They stand above the composer, where they are in view however the chat is scrolled. */

import {$, element} from "./dom.js";

const shown = new Map();  // by topic

/** Shows a notice in place of the topic's last one. `actions` maps the labels of buttons to what they do. */
export function notify(topic, text, {isError = false, actions = {}} = {}) {
  const button = (label, act, className = "") => {
    const onclick = () => {
      dismiss(topic);
      act();
    };
    return element("button", {className, onclick}, label);
  };
  const notice = element(
    "div",
    {className: isError ? "notice error" : "notice"},
    element("p", {role: "alert"}, text),
    ...Object.entries(actions).map(([label, act]) => button(label, act)),
    button("Dismiss", () => {}, "quiet"),
  );
  dismiss(topic);
  shown.set(topic, notice);
  $("notices").prepend(notice);
  $("notices").scrollTop = 0;
}

export function dismiss(topic) {
  if (shown.get(topic)?.contains(document.activeElement)) $("scroller").focus();
  shown.get(topic)?.remove();
  shown.delete(topic);
}
