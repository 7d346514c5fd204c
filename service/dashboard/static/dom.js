// Makes elements, and updates a page in place. Text is only ever set as text.

export function h(tag, attributes = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = document.createElement(name);
  element.handlers = {};
  if (classes.length) element.className = classes.join(" ");
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) element[key] = element.handlers[key] = value;
    else if (value !== false && value != null) element.setAttribute(key, value === true ? "" : value);
  }
  element.append(...present(children));
  return element;
}

const present = (children) => children.flat(Infinity).filter((child) => child != null && child !== false && child !== "");

// Nodes that stay are kept, and with them the focus, the selection, scroll positions and what was typed.
export function patch(parent, children) {
  const fresh = present([children]).map((child) => (child instanceof Node ? child : new Text(child)));
  const old = [...parent.childNodes];
  const twins = fresh.map((node) => {
    const at = old.findIndex((other) => other.nodeName === node.nodeName && identity(other) === identity(node));
    return at < 0 ? null : old.splice(at, 1)[0];
  });
  old.forEach((node) => node.remove());
  fresh.forEach((node, at) => {
    const placed = twins[at] ?? node;
    if (parent.childNodes[at] !== placed) parent.insertBefore(placed, parent.childNodes[at] ?? null);
    if (twins[at]) update(twins[at], node);
  });
}

const identity = (node) => node.getAttribute?.("key") ?? node.getAttribute?.("name") ?? node.classList?.[0];

function update(node, model) {
  if (node instanceof Text) {
    if (model.data.startsWith(node.data)) node.appendData(model.data.slice(node.length));
    else node.data = model.data;
    return;
  }
  for (const name of node.getAttributeNames()) {
    if (!model.hasAttribute(name) && name !== "open") node.removeAttribute(name);
  }
  for (const { name, value } of model.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  for (const key in { ...node.handlers, ...model.handlers }) node[key] = model.handlers[key] ?? null;
  node.handlers = model.handlers;
  const follows = node.matches(".log") && node.scrollTop + node.clientHeight >= node.scrollHeight - 8;
  patch(node, [...model.childNodes]);
  if (follows) node.scrollTop = node.scrollHeight;
}
