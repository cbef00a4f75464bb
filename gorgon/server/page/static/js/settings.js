/** The settings panel. A field that is left empty is not sent, so the server's default applies. */

import {$} from "./dom.js";
import {preferences, secrets} from "./preferences.js";

const form = $("settings");
const fields = form.elements;
const controls = [...fields, $("colours")];
const numbers = controls.filter(control => control.type === "number");
const areaOf = control => control === fields.key ? secrets : preferences;

export function setUpSettings({onChange, onNewKey}) {
  const load = () => {
    for (const control of controls) {
      const value = areaOf(control).get(control.name);
      if (control.type === "checkbox") control.checked = Boolean(value);
      else if (control.value !== value) control.value = value;
    }
  };
  for (const control of controls) {
    control.oninput = () => {
      areaOf(control).set(control.name, control.type === "checkbox" && !control.checked ? "" : control.value);
      onChange();
    };
  }
  fields.key.onchange = onNewKey;
  form.onkeydown = event => {
    if (event.key !== "Escape" || event.isComposing) return;
    show(false);
    $("show-settings").focus();
  };
  $("show-settings").onclick = () => show(form.hidden);
  addEventListener("storage", () => {
    load();
    onChange();
  });
  load();
}

export function systemPrompt() {
  return fields.system.value.trim();
}

export function coloursDrafts() {
  return $("colours").checked;
}

/** Returns the request fields that the user has set. */
export function requestOptions() {
  const options = Object.fromEntries(numbers.filter(field => field.value).map(field => [field.name, +field.value]));
  return fields.no_thinking.checked ? {...options, reasoning_effort: "none"} : options;
}

/** Returns whether the settings can be sent, and points at the wrong one if not. */
export function checkSettings() {
  if (!form.checkValidity()) show(true);
  return form.reportValidity();
}

export function showDefaults(defaults = {}) {
  for (const field of numbers) field.placeholder = defaults[field.name] ?? "default";
}

export function askForKey() {
  show(true);
  fields.key.focus();
}

function show(isShown) {
  form.hidden = !isShown;
  $("show-settings").ariaExpanded = isShown;
}
