/** Builds and updates the document. Text only ever goes in as text nodes. */

export const $ = id => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export function fromTemplate(id) {
  return $(id).content.firstElementChild.cloneNode(true);
}

/**
 * Makes `parent`'s children from index `start` on look like `wanted`. Nodes stay where they can, and with them the
 * focus, the selection and scroll positions.
 */
export function patch(parent, wanted, start = 0) {
  let old = parent.childNodes[start];
  for (const node of [...wanted]) {
    const next = old?.nextSibling;
    if (!old) parent.append(node);
    else if (old.nodeName !== node.nodeName) old.replaceWith(node);
    else if (!old.isEqualNode(node)) update(old, node);
    old = next;
  }
  while (old) {
    const next = old.nextSibling;
    old.remove();
    old = next;
  }
}

function update(old, node) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (node.data.startsWith(old.data)) old.appendData(node.data.slice(old.length));
    else old.data = node.data;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (!node.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const {name, value} of node.attributes) old.setAttribute(name, value);
  patch(old, node.childNodes);
}

/** Has a screen reader say `text`. */
export function announce(text) {
  $("announcer").textContent = text;
}
