export const getElement = (id) => document.getElementById(id);

// Strings are inserted as text nodes and never parsed as HTML, which prevents script injection.
export function createElement(selector, ...children) {
  const [tagName, ...classNames] = selector.split(".");
  const element = document.createElement(tagName);
  element.classList.add(...classNames);
  element.append(...children.filter(Boolean));
  return element;
}

// Replaces only the children that differ, so that a refresh preserves the text selection.
export function patchChildren(element, children) {
  const oldChildren = [...element.childNodes];
  const newChildren = [...createElement("div", ...children).childNodes];
  newChildren.forEach((child, index) => {
    if (!oldChildren[index]) element.append(child);
    else if (!oldChildren[index].isEqualNode(child)) oldChildren[index].replaceWith(child);
  });
  for (const child of oldChildren.slice(newChildren.length)) child.remove();
}

export function updateChildren(id, children, emptyText) {
  patchChildren(getElement(id), children.length || !emptyText ? children : [createElement("li.muted", emptyText)]);
}

// For rows that hold focus or expansion state: an element that is already a child is never reinserted.
export function updateRows(element, rows) {
  for (const child of [...element.children]) if (!rows.includes(child)) child.remove();
  rows.forEach((row, index) => {
    if (element.children[index] !== row) element.insertBefore(row, element.children[index] ?? null);
  });
}

// Each option is [value, label].
export function updateOptions(id, options, selectedValue = getElement(id).value) {
  updateChildren(id, options.map(([value, label]) => new Option(label, value)));
  const selectedIndex = Math.max(options.findIndex(([value]) => value === selectedValue), 0);
  // An assignment would reset the highlighted option of an open menu.
  if (getElement(id).selectedIndex !== selectedIndex) getElement(id).selectedIndex = selectedIndex;
}

// Unlike `disabled`, `aria-disabled` leaves the keyboard focus on the button.
export function setEnabled(button, isEnabled) {
  button.ariaDisabled = isEnabled ? null : "true";
}

// Runs one `action` at a time. The second click of a double click is ignored, because the first
// can put another button under the pointer.
export function bindAction(button, action) {
  let isPending = false;
  button.onclick = async (event) => {
    if (isPending || event.detail > 1 || button.ariaDisabled) return;
    isPending = true;
    try {
      await action();
    } finally {
      isPending = false;
    }
  };
  return button;
}
