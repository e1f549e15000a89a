// Makes a piece of the page match a fresh copy of it, changing as little as it can.
// Nodes that stay keep their focus, ticks, typed text and selected text.

const identity = (node) => `${node.nodeName}#${node.getAttribute?.("id") ?? ""}`;

export function morph(node, fresh) {
  if (node.isEqualNode(fresh)) return;
  if (node instanceof Element) {
    morphAttributes(node, fresh);
    morphChildren(node, fresh);
  } else {
    node.nodeValue = fresh.nodeValue;
  }
}

function morphAttributes(node, fresh) {
  const names = new Set([...node.getAttributeNames(), ...fresh.getAttributeNames()]);
  names.delete("open"); // the reader's choice
  for (const name of names) {
    const value = fresh.getAttribute(name);
    if (value === null) node.removeAttribute(name);
    else if (value !== node.getAttribute(name)) node.setAttribute(name, value);
  }
}

function morphChildren(parent, fresh) {
  const spare = Map.groupBy(parent.childNodes, identity);
  const wanted = [...fresh.childNodes].map((child) => {
    const match = spare.get(identity(child))?.shift();
    if (match) morph(match, child);
    return match ?? child;
  });
  for (const unmatched of [...spare.values()].flat()) unmatched.remove();

  let next = parent.firstChild;
  for (const child of wanted) {
    // Moving an element blurs it, so text gives way instead.
    while (child instanceof Element && next instanceof Text) next = next.nextSibling;
    if (child === next) next = next.nextSibling;
    else parent.insertBefore(child, next);
  }
}
