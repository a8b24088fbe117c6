// A key-value store on IndexedDB, which holds image blobs that would exceed the quota of localStorage.
const STORE_NAME = "chat";
let databasePromise = null;

function openDatabase() {
  return new Promise((resolve, reject) => {
    const request = indexedDB.open("omlx-lite");
    request.onupgradeneeded = () => request.result.createObjectStore(STORE_NAME);
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

async function runTransaction(mode, createRequest) {
  try {
    const transaction = (await (databasePromise ??= openDatabase())).transaction(STORE_NAME, mode);
    const request = createRequest(transaction.objectStore(STORE_NAME));
    transaction.commit(); // an implicit commit is lost if the page unloads first
    return await new Promise((resolve, reject) => {
      transaction.oncomplete = () => resolve(request.result);
      transaction.onabort = () => reject(transaction.error);
    });
  } catch (error) {
    throw new Error(`The browser cannot store this chat, so a reload will erase it. ${error.message}`);
  }
}

export const loadValue = (key) => runTransaction("readonly", (store) => store.get(key));
export const saveValue = (key, value) => runTransaction("readwrite", (store) => store.put(value, key));
