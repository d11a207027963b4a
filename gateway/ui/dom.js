// Strings become text nodes, and nothing on this page is ever parsed as HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children.filter(Boolean));
  return node;
}

export function say(node, text) {
  node.textContent = text;
  node.hidden = !text;
}

export const count = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });
export const duration = (ms) => (ms < 1000 ? `${count(ms)} ms` : `${count(ms / 1000)} s`);
export const bytes = (size) => (size < 2 ** 30 ? `${count(size / 2 ** 20)} MiB` : `${count(size / 2 ** 30)} GiB`);
export const facts = (...parts) => parts.filter(Boolean).join(" · ");
