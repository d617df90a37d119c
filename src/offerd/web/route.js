// All that a view shows follows from the address after `#`, so any of it can be linked to, also through a standby.

/** The fields that say where each of a view's lists stands. A new filter takes them all back to their start. */
export const FIRST_PAGES = { page: "", requests: "", offers: "", lost: "", files: "" };

const withoutEmpty = (fields) => Object.entries(fields).filter(([, value]) => value);

export function queryOf(fields) {
  const query = new URLSearchParams(withoutEmpty(fields)).toString();
  return query && `?${query}`;
}

export function href(view, fields = {}) {
  return `#/${view}${queryOf(fields)}`;
}

export function here() {
  const [, view, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/);
  return { view, fields: Object.fromEntries(new URLSearchParams(query)) };
}

/** The address of this view, with some fields changed. */
export function changed(fields) {
  return href(here().view, { ...here().fields, ...fields });
}

/** Changes fields of the address without adding to the browser's history, as for each letter of a search. */
export function change(fields) {
  location.replace(changed(fields));
}
