import { createElement, getElement } from "./dom.js";

const THUMBNAIL_SIZE = 480;

// Returns {name, blob, thumbnail}. `blob` is a copy, because a File is unreadable once its source changes.
export async function readImage(file) {
  const blob = new Blob([await file.arrayBuffer()], { type: file.type });
  const isSupported = getElement("image-input").accept.split(",").includes(file.type);
  const bitmap = isSupported && (await createImageBitmap(blob).catch(() => null));
  if (!bitmap) throw new Error(`${file.name} is not a readable PNG, JPEG, WebP or GIF image.`);
  const scale = Math.min(1, THUMBNAIL_SIZE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((length) => Math.ceil(length * scale));
  const context = new OffscreenCanvas(width, height).getContext("2d");
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, 0, 0, width, height);
  bitmap.close();
  return { name: file.name, blob, thumbnail: await context.canvas.convertToBlob() };
}

// A canvas, because the CSP blocks data: and blob: URLs in an <img>.
export function createThumbnail({ name, thumbnail }) {
  const canvas = Object.assign(createElement("canvas"), { role: "img", ariaLabel: name, title: name });
  createImageBitmap(thumbnail).then((bitmap) => {
    Object.assign(canvas, { width: bitmap.width, height: bitmap.height });
    canvas.getContext("2d").drawImage(bitmap, 0, 0);
  });
  return canvas;
}

export function encodeDataUrl({ blob }) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
}
