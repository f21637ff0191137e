// Who is signed in, and which page they are on. The page and its filters are in the address, so a link can be shared.

// The console's or the portal's sign-in fills this in.
export const session = {};

export const route = () => new URL(location.hash.slice(1).replace(/^\/*/, "/"), "http://page");
export const go = (path) => (location.hash = path);

export const parameter = (name) => route().searchParams.get(name) ?? "";

export function setParameter(name, value) {
  const url = route();
  if (value) url.searchParams.set(name, value);
  else url.searchParams.delete(name);
  history.replaceState(null, "", `#${url.pathname}${url.search}`);
}
