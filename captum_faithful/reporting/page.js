// This script gives every page its large view and its filters.
// The page's Content-Security-Policy allows it by its hash, so it is the same in every page.
// The user's text reaches it only through attributes, and it writes that text only as text.
"use strict";

// The large view

const LARGE_VIEW = `
  <div class="steps">
    <button class="previous" aria-label="Previous picture">←</button>
    <button class="next" aria-label="Next picture">→</button>
    <span class="position aside"></span>
    <button class="close" autofocus>Close</button>
  </div>
  <div class="stage"><img class="photo" alt="The image"><img class="map" alt="Its map"></div>
  <p class="opacity"><label>Map's opacity <input type="range" value="60" step="5"></label></p>
  <p class="no-map aside">This image has no map.</p>
  <div aria-live="polite">
    <p><b><bdi class="name"></bdi></b></p>
    <p class="caption"></p>
  </div>`;
const STEP_OF_KEY = { ArrowLeft: -1, ArrowRight: 1 };

function visiblePicturesAround(picture) {
  const section = picture.closest("section") ?? picture.closest("[data-filtered]") ?? document.body;
  const pictures = [...section.querySelectorAll("button.picture")];
  const isVisible = (other) => !other.closest("[hidden], details:not([open])");
  return pictures.filter((other) => other === picture || isVisible(other));
}

function setUpLargeView() {
  const dialog = document.createElement("dialog");
  dialog.setAttribute("aria-label", "Large view");
  dialog.innerHTML = LARGE_VIEW;
  document.body.append(dialog);
  const part = (selector) => dialog.querySelector(selector);
  let opener = null;
  let pictures = [];
  let position = 0;

  function show(index) {
    // The last picture is followed by the first.
    position = (index + pictures.length) % pictures.length;
    const picture = pictures[position];
    const map = picture.querySelector(".map");
    part(".photo").src = picture.querySelector(".photo").src;
    if (map) {
      part(".map").src = map.src;
    }
    part(".map").hidden = !map;
    part(".opacity").hidden = !map;
    part(".no-map").hidden = Boolean(map);
    part(".name").textContent = picture.dataset.name;
    part(".caption").textContent = picture.dataset.caption;
    part(".position").textContent = `${position + 1} of ${pictures.length}`;
  }

  document.addEventListener("click", (event) => {
    const picture = event.target.closest("button.picture");
    if (picture) {
      opener = picture;
      pictures = visiblePicturesAround(picture);
      show(pictures.indexOf(picture));
      dialog.showModal();
    }
  });
  // The document listens, since the focus leaves the dialog when a step hides the slider.
  document.addEventListener("keydown", (event) => {
    const step = STEP_OF_KEY[event.key];
    const isBrowserShortcut = event.altKey || event.ctrlKey || event.metaKey;
    if (dialog.open && step && !isBrowserShortcut) {
      // The slider would move too. It still follows the up and down arrows.
      event.preventDefault();
      show(position + step);
    }
  });
  part("input").addEventListener("input", (event) => {
    part(".map").style.opacity = event.target.value / 100;
  });
  part(".previous").addEventListener("click", () => show(position - 1));
  part(".next").addEventListener("click", () => show(position + 1));
  part(".close").addEventListener("click", () => dialog.close());
  // Safari does not focus a button that is clicked, and so would not return to it by itself.
  dialog.addEventListener("close", () => opener.focus());
}

// The filters

function filtersOf(list) {
  return [...list.querySelectorAll("select[data-filter]")];
}

function passes(item, filter) {
  const tokens = item.getAttribute(`data-${filter.dataset.filter}`) ?? "";
  return filter.value === "" || tokens.split(/\s+/).includes(filter.value);
}

function applyFilters(list) {
  const filters = filtersOf(list);
  const items = [...list.querySelectorAll("[data-item]")];
  for (const item of items) {
    item.hidden = !filters.every((filter) => passes(item, filter));
  }
  const shownItems = items.filter((item) => !item.hidden);
  for (const counter of list.querySelectorAll("[data-shown]")) {
    counter.textContent = shownItems.length;
  }
}

function setFiltersFrom(link) {
  const list = document.getElementById(link.getAttribute("href").slice(1));
  const pairs = link.dataset.set.split(/\s+/);
  for (const filter of filtersOf(list)) {
    const prefix = `${filter.dataset.filter}=`;
    const pair = pairs.find((candidate) => candidate.startsWith(prefix));
    filter.value = pair ? pair.slice(prefix.length) : "";
  }
  applyFilters(list);
}

function setUpFilters() {
  for (const list of document.querySelectorAll("[data-filtered]")) {
    applyFilters(list);
    list.addEventListener("change", () => applyFilters(list));
    // A browser may restore the choices after a reload, without a change event.
    window.addEventListener("pageshow", () => applyFilters(list));
  }
  for (const link of document.querySelectorAll("a[data-set]")) {
    link.addEventListener("click", () => setFiltersFrom(link));
  }
}

document.addEventListener("DOMContentLoaded", () => {
  setUpLargeView();
  setUpFilters();
});
