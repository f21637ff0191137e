-- Limits and leases. The arithmetic is that of tenancy/meter.py, and one contract test suite holds both.
--
--   meters:TENANT       hash of a key's id, or '' for the tenant, to its meter's fields with spaces between
--   days:TENANT/KEY     hash of a day's number to "TOKENS SPEND", as billed to that scope
--   lease:REQUEST       hash of tenant, lease, labels, what is reserved (held, held_spend), and the last checkpoint
--   leases              sorted set of request ids, by expiry

local MINUTE_MS, HOUR_MS, DAY_MS = 60000, 3600000, 86400000
local LEASE_MS, GRANT_DIVISOR, MIN_GRANT_TOKENS = $LEASE_MS, $GRANT_DIVISOR, $MIN_GRANT_TOKENS
local METER_FIELDS, LIMITS = {$METER_FIELDS}, {$LIMITS}
local IS_MONEY = {reserved_spend = true, day_spend = true, month_spend = true, prepaid_spend = true}

local function day_of(ms) return math.floor(ms / DAY_MS) end

-- Months since March of the year 0, by the 400-year cycle of the Gregorian calendar, and the day of the month.
local function date_of(day)
  local cycle, rest = math.floor((day + 719468) / 146097), (day + 719468) % 146097
  local year = math.floor((rest - math.floor(rest / 1460) + math.floor(rest / 36524) - math.floor(rest / 146096)) / 365)
  local day_of_year = rest - (365 * year + math.floor(year / 4) - math.floor(year / 100))
  local month = math.floor((5 * day_of_year + 2) / 153)
  return (cycle * 400 + year) * 12 + month, day_of_year - math.floor((153 * month + 2) / 5) + 1
end

-- A month that is too short for the billing day begins on its last day.
local function billing_month_of(day, billing_day)
  local month, day_of_month = date_of(day)
  return (day_of_month >= billing_day or date_of(day + 1) > month) and month or month - 1
end

local function given(value) return value ~= cjson.null and value or nil end

local function refill(debt, per_minute, minutes)
  return per_minute and math.max(0, math.min(debt, per_minute) - per_minute * minutes) or 0
end

-- The tenant's document, with the settings of its plan that it does not override. See tenancy/plans.py.
local function read_tenant(id)
  local tenant = read_document('tenant', id)
  local plan = tenant and given(tenant.plan) and read_document('plan', tenant.plan)
  if plan then
    for _, name in ipairs(given(tenant.overrides) or {}) do plan.settings[name] = nil end
    plan.settings.suspended = tenant.suspended or plan.settings.suspended
    for name, value in pairs(plan.settings) do
      local limit = string.match(name, '^limits%.(.*)')
      if limit then tenant.limits[limit] = value else tenant[name] = value end
    end
  end
  return tenant or {limits = {}, deleted = true}
end

local function days_key(account, scope) return PREFIX .. 'days:' .. account.tenant .. '/' .. scope.key_id end

local function parse_day(sums)
  local tokens, spend = string.match(sums or '0 0', '(%S+) (%S+)')
  return tonumber(tokens), money(spend)
end

-- Takes up the quotas of the present day and month. A new day has bills already only if the clock has jumped.
local function count_days(account, scope)
  local meter, today, days = scope.meter, day_of(now), {}
  local month = billing_month_of(today, account.billing_day)
  for day = today - 31, today + 31 do
    if billing_month_of(day, account.billing_day) == month then table.insert(days, day) end
  end
  meter.billing_day, meter.month_tokens, meter.month_spend = account.billing_day, 0, NO_MONEY
  for index, sums in ipairs(redis.call('HMGET', days_key(account, scope), unpack(days))) do
    local tokens, spend = parse_day(sums)
    meter.month_tokens, meter.month_spend = meter.month_tokens + tokens, meter.month_spend + spend
    if days[index] == today then meter.day_tokens, meter.day_spend = tokens, spend end
  end
end

local function meter_text(meter)
  local values = {}
  for index, name in ipairs(METER_FIELDS) do values[index] = (IS_MONEY[name] and money_text or text)(meter[name]) end
  return table.concat(values, ' ')
end

local function save_scope(account, scope)
  scope.text = meter_text(scope.meter)
  redis.call('HSET', PREFIX .. 'meters:' .. account.tenant, scope.key_id, scope.text)
end

local function save_meters(account)
  for _, scope in ipairs(account.scopes) do save_scope(account, scope) end
end

local function add_scope(account, key_id, limits)
  local meter, scope = {}, {key_id = key_id, limits = {}}
  for name, limit in pairs(limits) do scope.limits[name] = given(limit) end
  local next_value = string.gmatch(redis.call('HGET', PREFIX .. 'meters:' .. account.tenant, key_id) or '', '%S+')
  for _, name in ipairs(METER_FIELDS) do meter[name] = (IS_MONEY[name] and money or tonumber)(next_value() or '0') end
  scope.meter = meter
  local was_set_back, minutes = now < meter.at_ms, math.max(0, now - meter.at_ms) / MINUTE_MS
  meter.request_debt = refill(meter.request_debt, scope.limits.requests_per_minute, minutes)
  meter.token_debt = refill(meter.token_debt, scope.limits.tokens_per_minute, minutes)
  if day_of(now) ~= day_of(meter.at_ms) or meter.billing_day ~= account.billing_day then count_days(account, scope) end
  meter.at_ms = now
  if was_set_back then save_scope(account, scope) end  -- a refusal saves nothing, and the buckets must refill from now
  table.insert(account.scopes, scope)
end

-- The meters of a tenant, of one key and of each key that it counts against, brought up to the present.
local function load_account(tenant_id, key_id)
  local tenant = read_tenant(tenant_id)
  local account = {tenant = tenant_id, scopes = {}, active = not (tenant.suspended or tenant.deleted)}
  account.billing_day, account.prepaid = tenant.billing_day or 1, tenant.prepaid
  account.credited = operations.get('credited', tenant_id)
  add_scope(account, '', tenant.limits)
  while key_id ~= '' do
    local budget = read_document('budget', key_id) or {limits = {}}
    add_scope(account, key_id, budget.limits)
    key_id = given(budget.parent) or ''
  end
  return account
end

-- The same, with the terms of a lease or a record.
local function load_for(tenant_id, labels)
  local key_id, _, tier, prices = unpack(cjson.decode(labels))
  local account = load_account(tenant_id, key_id)
  account.key_id, account.terms, account.is_rate_limited = key_id, parse_terms(prices), tier ~= '$BATCH_TIER'
  return account
end

local function remaining(scope, name, limit)
  local kind, meter = LIMITS[name], scope.meter
  if kind.unit == 'spend' then
    local left = money(limit) - meter[kind.counter] - meter.reserved_spend
    return left < NO_MONEY and NO_MONEY or left
  end
  return math.max(0, math.floor(limit - meter[kind.counter] - (kind.is_quota and meter.reserved_tokens or 0)))
end

local function free_balance(account)
  return remaining(account.scopes[1], '$BALANCE', account.credited and cjson.decode(account.credited).total or '0')
end

-- By unit, the least that remains of any limit that applies to the lease. A unit without one is left out.
local function least_remaining(account)
  local least = {spend = account.terms.prepaid and free_balance(account) or nil}
  for _, scope in ipairs(account.scopes) do
    for name, limit in pairs(scope.limits) do
      local unit = LIMITS[name].unit
      if account.is_rate_limited or LIMITS[name].is_quota then
        local left = remaining(scope, name, limit)
        if not least[unit] or left < least[unit] then least[unit] = left end
      end
    end
  end
  return least
end

local function to_reserve(terms, prompt, output, requests)
  local spend = (terms.input < terms.cached and terms.cached or terms.input) * prompt + terms.output * output
  return {requests = requests, tokens = prompt + output, spend = spend}
end

local function reserve(account, lease, amounts)
  lease.held, lease.held_spend = lease.held + amounts.tokens, lease.held_spend + amounts.spend
  for _, scope in ipairs(account.scopes) do
    local meter = scope.meter
    meter.reserved_tokens, meter.reserved_spend = meter.reserved_tokens + amounts.tokens, meter.reserved_spend + amounts.spend
    if account.is_rate_limited then
      meter.open_requests, meter.request_debt = meter.open_requests + amounts.requests, meter.request_debt + amounts.requests
      meter.token_debt = meter.token_debt + amounts.tokens
    end
  end
end

local function grant_reply(tokens, account)
  local reply = {tokens, account.active and 1 or 0, account.prepaid and 1 or 0, account.credited}
  for _, scope in ipairs(account.scopes) do
    local limits = {}
    for name, limit in pairs(scope.limits) do limits[name] = type(limit) == 'number' and text(limit) or limit end
    table.insert(reply, scope.key_id .. '|' .. cjson.encode(limits) .. '|' .. (scope.text or meter_text(scope.meter)))
  end
  return reply
end

-- Reserves a grant of output tokens, extends the lease, and saves it and the meters.
local function grant(account, lease, wanted)
  local least, price = least_remaining(account), account.terms.output
  local affordable = least.spend and NO_MONEY < price and times_affordable(least.spend, price)
  local room = math.min(least.tokens or math.huge, affordable or math.huge)
  local tokens = math.min(wanted, room, math.max(MIN_GRANT_TOKENS, math.floor(room / GRANT_DIVISOR)))
  reserve(account, lease, to_reserve(account.terms, 0, tokens, 0))
  redis.call('HSET', PREFIX .. 'lease:' .. lease.id, 'held', text(lease.held), 'held_spend', money_text(lease.held_spend))
  redis.call('ZADD', PREFIX .. 'leases', text(now + LEASE_MS), lease.id)
  save_meters(account)
  return grant_reply(tokens, account)
end

-- An open lease, and its account.
local function load_lease(id)
  local stored = redis.call('HMGET', PREFIX .. 'lease:' .. id, 'tenant', 'labels', 'held', 'held_spend')
  local tenant, labels, held, held_spend = unpack(stored)
  if not tenant then return nil end
  return {id = id, labels = labels, held = tonumber(held), held_spend = money(held_spend)}, load_for(tenant, labels)
end

-- Deletes a lease, and returns to the meters what the request did not use. The caller saves them.
local function release(account, lease, used_requests, used_tokens)
  for _, scope in ipairs(account.scopes) do
    local meter = scope.meter
    meter.reserved_tokens, meter.reserved_spend = meter.reserved_tokens - lease.held, meter.reserved_spend - lease.held_spend
    if account.is_rate_limited then
      meter.open_requests = meter.open_requests - 1
      meter.request_debt = math.max(0, meter.request_debt - (1 - used_requests))
      meter.token_debt = math.max(0, meter.token_debt - (lease.held - used_tokens))
    end
  end
  redis.call('DEL', PREFIX .. 'lease:' .. lease.id)
  redis.call('ZREM', PREFIX .. 'leases', lease.id)
end

-- Counts a record against the quotas. Negative amounts are a refund. The caller saves the meters.
local function add_billed(account, tokens, spend, finished_ms)
  local day, today = day_of(finished_ms), day_of(now)
  local is_this_month = day == today
    or billing_month_of(day, account.billing_day) == billing_month_of(today, account.billing_day)
  for _, scope in ipairs(account.scopes) do
    local meter = scope.meter
    local day_tokens, day_spend = parse_day(redis.call('HGET', days_key(account, scope), day))
    redis.call('HSET', days_key(account, scope), day, text(day_tokens + tokens) .. ' ' .. money_text(day_spend + spend))
    if day == today then meter.day_tokens, meter.day_spend = meter.day_tokens + tokens, meter.day_spend + spend end
    if is_this_month then meter.month_tokens, meter.month_spend = meter.month_tokens + tokens, meter.month_spend + spend end
    if account.terms.prepaid then meter.prepaid_spend = meter.prepaid_spend + spend end
  end
end

function operations.limit_status(tenant, key_id) return grant_reply(0, load_account(tenant, key_id)) end

function operations.admit(id, tenant, lease_json, labels, prompt, wanted)
  prompt = tonumber(prompt)
  local opened, account = load_lease(id)
  if opened then return grant_reply(opened.held - prompt, account) end  -- a retry by the client library
  account = load_for(tenant, labels)
  if not account.active then return grant_reply(0, account) end
  local needed = to_reserve(account.terms, prompt, 1, 1)
  for unit, left in pairs(least_remaining(account)) do
    if left < needed[unit] then return grant_reply(0, account) end
  end
  local lease = {id = id, held = 0, held_spend = NO_MONEY}
  redis.call(
    'HSET', PREFIX .. 'lease:' .. id, 'tenant', tenant, 'lease', lease_json, 'labels', labels,
    'prompt', 0, 'cached', 0, 'completion', 0)
  reserve(account, lease, to_reserve(account.terms, prompt, 0, 1))
  return grant(account, lease, tonumber(wanted))
end

function operations.renew(id, prompt, cached, completion, wanted)
  local lease, account = load_lease(id)
  if not lease then return false end
  redis.call('HSET', PREFIX .. 'lease:' .. id, 'prompt', prompt, 'cached', cached, 'completion', completion)
  return grant(account, lease, account.active and tonumber(wanted) or 0)
end
