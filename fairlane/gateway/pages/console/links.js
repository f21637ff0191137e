// Links between the console's pages.

import { link } from "../shared/widgets.js";

export const tenantLink = (id, label = id) => link(`/tenants/${id}`, label);
export const planLink = (id) => link(`/plans/${id}`, id);
