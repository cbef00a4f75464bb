/** The model picker. */

import {listModels} from "./api.js";
import {$, element, patch} from "./dom.js";
import {preferences} from "./preferences.js";
import {showDefaults} from "./settings.js";

let models = [];

export async function loadModels() {
  models = (await listModels()).filter(model => model.tasks.includes("generate"));
  if (!models.length) throw new Error("This server only embeds or reranks. To chat, serve a language model too.");
}

/** Returns the entry of /v1/models that answers for `name`: its own, or else the last one picked, or else the first. */
export function modelFor(name) {
  const find = id => models.find(model => model.id === id);
  return find(name) ?? find(preferences.get("model")) ?? models[0] ?? {id: name};
}

export function showModels(chat) {
  const model = modelFor(chat.model);
  patch($("model"), models.map(({id}) => element("option", {value: id}, id)));
  if ($("model").value !== model.id) $("model").value = model.id;
  $("attach").hidden = model.sees_images === false;  // unknown until the model has been loaded
  showDefaults(model.defaults);
}

export function setUpModels({onPick}) {
  $("model").onchange = () => {
    preferences.set("model", $("model").value);
    onPick($("model").value);
  };
}
