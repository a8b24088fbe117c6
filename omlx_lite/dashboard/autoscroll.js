// Keeps `container` scrolled to its end while `content` grows, until the user scrolls up.
// Returns a function that resumes following.
export function followContent(container, content) {
  let [isFollowing, lastScrollTop] = [true, 0];

  function scrollToEnd() {
    isFollowing = true;
    container.scrollTop = container.scrollHeight;
    lastScrollTop = container.scrollTop;
  }

  // The distance to the end alone is not enough: one chunk can add any height before a scroll event.
  container.onscroll = () => {
    const { scrollTop, scrollHeight, clientHeight } = container;
    if (scrollHeight - scrollTop - clientHeight < 2) isFollowing = true;
    else if (scrollTop < lastScrollTop) isFollowing = false;
    lastScrollTop = scrollTop;
  };
  // Expanding a <details> must not scroll its summary out of view.
  content.addEventListener("click", ({ target }) => {
    if (target.matches("details:not([open]) > summary")) isFollowing = false;
  });
  const observer = new ResizeObserver(() => isFollowing && scrollToEnd());
  for (const element of [container, content]) observer.observe(element);
  return scrollToEnd;
}
