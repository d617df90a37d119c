// Making and updating elements. Text only ever becomes a text node, so a name that holds markup stays a name.

/** `h("td.number", {title}, ...children)`. Children may be nested in lists, and null, false and undefined are left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (isNothing(value)) continue;
    if (name === "style") for (const entry of Object.entries(value)) element.style.setProperty(...entry);
    else if (name.startsWith("on")) element[name] = value;
    else element.setAttribute(name, value === true ? "" : value);
  }
  element.classList.add(...classes.filter(Boolean));
  element.append(...nodes(children));
  return element;
}

/**
 * Make `parent` hold these children while keeping its elements, so that focus and selection survive an update.
 * A child with a `data-key` keeps the element that had that key, so the focus stays with a row as others come and go.
 */
export function patch(parent, ...children) {
  const wanted = nodes(children);
  const keyOf = (node) => node?.dataset?.key;
  const keys = new Set(wanted.map(keyOf));
  for (const old of [...parent.children]) if (keyOf(old) && !keys.has(keyOf(old))) old.remove();
  wanted.forEach((node, index) => {
    const old = parent.childNodes[index];
    if (!old || keyOf(old) !== keyOf(node)) parent.insertBefore(node, old ?? null);
    else if (old.nodeName !== node.nodeName) old.replaceWith(node);
    else if (old.nodeType === Node.TEXT_NODE) old.data === node.data || (old.data = node.data);
    else if (old !== node) copy(node, old);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function copy(from, to) {
  for (const { name } of [...to.attributes]) if (!from.hasAttribute(name)) to.removeAttribute(name);
  for (const { name, value } of from.attributes) {
    if (to.getAttribute(name) === value) continue;
    if (name === "style")
      to.style.cssText = from.style.cssText; // The Content-Security-Policy forbids the attribute.
    else to.setAttribute(name, value);
  }
  to.onclick = from.onclick;
  patch(to, [...from.childNodes]);
}

function nodes(children) {
  return children
    .flat(Infinity)
    .filter((child) => !isNothing(child))
    .map((child) => (child instanceof Node ? child : document.createTextNode(child)));
}

function isNothing(value) {
  return value === null || value === undefined || value === false;
}
