// Update a part of the page in place, so that focus, scrolling and what the user has typed or unfolded stay.

/** Make `node` equal to `fresh`, whose children it may take. Elements that `isFrozen` stay as they are. */
export function morph(node, fresh, isFrozen) {
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (node.nodeValue !== fresh.nodeValue) node.nodeValue = fresh.nodeValue;
  } else if (!isFrozen(node) && !node.isEqualNode(fresh)) {
    copyAttributes(node, fresh);
    if (!node.matches("[data-chart]")) morphChildren(node, fresh, isFrozen);
  }
}

function copyAttributes(element, fresh) {
  for (const name of new Set([...element.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === element.getAttribute(name)) continue;
    if (value === null) element.removeAttribute(name);
    else element.setAttribute(name, value);
  }
}

function morphChildren(parent, fresh, isFrozen) {
  let next = parent.firstChild;
  const removeUpTo = (end) => {
    while (next !== end) {
      const stale = next;
      next = next.nextSibling;
      stale.remove();
    }
  };
  for (const wanted of [...fresh.childNodes]) {
    const match = counterpart(wanted, next);
    if (match) {
      removeUpTo(match);
      next = match.nextSibling;
      morph(match, wanted, isFrozen);
    } else {
      parent.insertBefore(wanted, next);
    }
  }
  removeUpTo(null);
}

/** Return the old node that stands for `wanted`: a later sibling of its id or, with no id, the next one. */
function counterpart(wanted, next) {
  const key = (node) => `${node.nodeName} ${node.id ?? ""} ${node.matches?.("[data-chart]")}`;
  for (let node = next; node; node = wanted.id ? node.nextSibling : null) {
    if (key(node) === key(wanted)) return node;
  }
  return null;
}
