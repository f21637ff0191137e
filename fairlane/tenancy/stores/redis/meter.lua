-- Limits and leases. The arithmetic is that of tenancy/meter.py, and one contract test suite holds both.
--
--   meters:TENANT       hash of a key's id, or '' for the tenant, to its meter, packed as METER
--   days:TENANT/KEY     hash of a day's number to "TOKENS SPEND", as billed to that scope. The meter's own day is
--                       written here when the meter leaves it
--   lease:REQUEST       hash of tenant, lease, labels, terms packed as TERMS, `reserved` packed as RESERVED, and the
--                       last checkpoint
--   leases              sorted set of request ids, by expiry
--
-- Every request runs this several times, so numbers are stored packed: to format and parse them would be most of the
-- work. A scope's amounts of money stay packed. Only the upgrade from format 1 writes meters and leases as text.

local GRANT_DIVISOR, MIN_GRANT_TOKENS = $GRANT_DIVISOR, $MIN_GRANT_TOKENS
local METER = '<xddddddddc24c24c24c24'  -- a zero byte, and the fields of Meter; meter.py reads it too
local TERMS = '<BBc24c24c24c24s'  -- meter.py writes it
local RESERVED = '<dc24'

local function day_of(ms) return math.floor(ms / DAY_MS) end

-- Months since March of the year 0. A month that is too short for the billing day begins on its last day.
local function billing_month_of(day, billing_day)
  -- The month, by the 400-year cycle of the Gregorian calendar, and the day of the month.
  local function date_of(day)
    local cycle, rest = math.floor((day + 719468) / 146097), (day + 719468) % 146097
    local year = math.floor((rest - math.floor(rest / 1460) + math.floor(rest / 36524) - math.floor(rest / 146096)) / 365)
    local day_of_year = rest - (365 * year + math.floor(year / 4) - math.floor(year / 100))
    local month = math.floor((5 * day_of_year + 2) / 153)
    return (cycle * 400 + year) * 12 + month, day_of_year - math.floor((153 * month + 2) / 5) + 1
  end
  local month, day_of_month = date_of(day)
  return (day_of_month >= billing_day or date_of(day + 1) > month) and month or month - 1
end

local function parse_day(sums)
  local tokens, spend = string.match(sums or '0 0', '(%S+) (%S+)')
  return tonumber(tokens), money(spend)
end

-- Takes up the quotas of the present day and month. A new day has bills already only if the clock has jumped.
local function count_days(account, scope)
  local key, today, days = PREFIX .. 'days:' .. account.tenant .. '/' .. scope.key_id, day_of(now), {}
  if scope.at_ms > 0 then
    redis.call('HSET', key, day_of(scope.at_ms), text(scope.day_tokens) .. ' ' .. money_text(unpacked(scope.day_spend)))
  end
  local month = billing_month_of(today, account.billing_day)
  for day = today - 31, today + 31 do
    if billing_month_of(day, account.billing_day) == month then table.insert(days, day) end
  end
  scope.billing_day, scope.month_tokens, scope.month_spend = account.billing_day, 0, PACKED_ZERO
  for index, sums in ipairs(redis.call('HMGET', key, unpack(days))) do
    local tokens, spend = parse_day(sums)
    scope.month_tokens, scope.month_spend = scope.month_tokens + tokens, packed_plus(scope.month_spend, spend)
    if days[index] == today then scope.day_tokens, scope.day_spend = tokens, packed(spend) end
  end
end

local function pack_meter(scope)
  return struct.pack(
    METER, scope.at_ms, scope.billing_day, scope.request_debt, scope.token_debt, scope.open_requests,
    scope.reserved_tokens, scope.day_tokens, scope.month_tokens,
    scope.reserved_spend, scope.day_spend, scope.month_spend, scope.prepaid_spend)
end

local function unpack_meter(stored)
  if stored and string.byte(stored) == 0 then return struct.unpack(METER, stored) end
  local values = {}
  for value in string.gmatch(stored or '0 0 0 0 0 0 0 0 0 0 0 0', '%S+') do
    table.insert(values, #values < 8 and tonumber(value) or packed(money(value)))
  end
  return unpack(values)
end

local function refill(debt, per_minute, minutes)
  if not per_minute then return 0 end
  debt = (debt < per_minute and debt or per_minute) - per_minute * minutes
  return debt > 0 and debt or 0
end

-- Adds a scope, which is a meter with its limits. Returns the key whose limits apply next.
local function add_scope(account, key_id, rules, stored)
  local shown, parent, active, months_begin, credited, requests_per_minute, tokens_per_minute, limits = cmsgpack.unpack(rules)
  if key_id == '' then account.active, account.billing_day, account.credited = active, months_begin, credited end
  local at_ms, billing_day, request_debt, token_debt, open_requests, reserved_tokens, day_tokens, month_tokens,
    reserved_spend, day_spend, month_spend, prepaid_spend = unpack_meter(stored)
  local minutes = now > at_ms and (now - at_ms) / MINUTE_MS or 0
  local scope = {
    key_id = key_id, shown = shown, limits = limits, at_ms = at_ms, billing_day = billing_day,
    request_debt = refill(request_debt, requests_per_minute, minutes),
    token_debt = refill(token_debt, tokens_per_minute, minutes),
    open_requests = open_requests, reserved_tokens = reserved_tokens, day_tokens = day_tokens, month_tokens = month_tokens,
    reserved_spend = reserved_spend, day_spend = day_spend, month_spend = month_spend, prepaid_spend = prepaid_spend}
  local is_new_period = now - now % DAY_MS ~= at_ms - at_ms % DAY_MS or billing_day ~= account.billing_day
  if is_new_period then count_days(account, scope) end
  scope.at_ms = now
  -- A read or a refusal saves nothing else, and after the clock is set back the buckets must refill from now.
  if stored and (is_new_period or now < at_ms) then redis.call('HSET', account.meters_key, key_id, pack_meter(scope)) end
  account.scopes[#account.scopes + 1] = scope
  return parent
end

-- The meters of a tenant, of one key and of each key that it counts against, brought up to the present.
local function load_account(tenant, key_id, terms, is_rate_limited)
  local account = {
    tenant = tenant, key_id = key_id, terms = terms, is_rate_limited = is_rate_limited, scopes = {},
    meters_key = PREFIX .. 'meters:' .. tenant, active = false, billing_day = 1, credited = PACKED_ZERO}
  local rules = redis.call('HMGET', PREFIX .. 'rules', 'tenant ' .. tenant, 'key ' .. key_id)
  local meters = redis.call('HMGET', account.meters_key, '', key_id)
  add_scope(account, '', rules[1] or save_rules('tenant', tenant), meters[1])
  rules, meters = rules[2], meters[2]
  while key_id ~= '' do
    key_id = add_scope(account, key_id, rules or save_rules('key', key_id), meters)
    if key_id ~= '' then
      rules, meters = redis.call('HGET', PREFIX .. 'rules', 'key ' .. key_id), redis.call('HGET', account.meters_key, key_id)
    end
  end
  return account
end

-- The same, with the terms of a lease or a record.
local function load_for(tenant, labels)
  labels = cjson.decode(labels)
  return load_account(tenant, labels[1], parse_terms(labels[4]), labels[3] ~= '$BATCH_TIER')
end

-- The same, from the labels packed as TERMS.
local function load_for_terms(tenant, packed_terms)
  local is_rate_limited, prepaid, input, cached, output, fee, key_id = struct.unpack(TERMS, packed_terms)
  local terms = {
    prepaid = prepaid == 1, input = unpacked(input), cached = unpacked(cached), output = unpacked(output), fee = unpacked(fee)}
  return load_account(tenant, key_id, terms, is_rate_limited == 1)
end

-- Returns each scope's key id and packed meter.
local function save_meters(account)
  local fields = {}
  for index, scope in ipairs(account.scopes) do fields[2 * index - 1], fields[2 * index] = scope.key_id, pack_meter(scope) end
  redis.call('HSET', account.meters_key, unpack(fields))
  return fields
end

local function free_balance(account)
  return packed_left(account.credited, account.scopes[1].prepaid_spend, account.scopes[1].reserved_spend)
end

-- The least that remains of the limits that apply to the lease: requests, tokens, and money if any limits it.
local function least_remaining(account)
  local least = {requests = math.huge, tokens = math.huge}
  local spend = account.terms.prepaid and free_balance(account)
  for _, scope in ipairs(account.scopes) do
    local limits = scope.limits
    for index = 1, #limits, 4 do
      local unit, used, is_quota, limit = limits[index], scope[limits[index + 1]], limits[index + 2], limits[index + 3]
      if unit == 'spend' then
        local left = packed_left(limit, used, scope.reserved_spend)
        if not spend or left < spend then spend = left end
      elseif is_quota or account.is_rate_limited then
        local left = limit - used - (is_quota and scope.reserved_tokens or 0)
        if left < least[unit] then least[unit] = left end
      end
    end
  end
  return least.requests, math.max(0, math.floor(least.tokens)), spend
end

local function grant_size(wanted, tokens_left, spend_left, price)
  local room = spend_left and price ~= NO_MONEY and NO_MONEY < price and times_affordable(spend_left, price) or math.huge
  room = math.min(room, tokens_left)
  return math.min(wanted, room, math.max(MIN_GRANT_TOKENS, math.floor(room / GRANT_DIVISOR)))
end

local function reserve(account, requests, tokens, spend)
  for _, scope in ipairs(account.scopes) do
    scope.reserved_tokens, scope.reserved_spend = scope.reserved_tokens + tokens, packed_plus(scope.reserved_spend, spend)
    if account.is_rate_limited then
      scope.open_requests, scope.request_debt = scope.open_requests + requests, scope.request_debt + requests
      scope.token_debt = scope.token_debt + tokens
    end
  end
end

-- The tokens granted, and each scope's rules as JSON and its packed meter. `saved` is from `save_meters`.
local function grant_reply(tokens, account, saved)
  local reply = {tokens}
  for index, scope in ipairs(account.scopes) do
    reply[2 * index], reply[2 * index + 1] = scope.shown, saved and saved[2 * index] or pack_meter(scope)
  end
  return reply
end

-- An open lease, and its account.
local function load_lease(id)
  local key = PREFIX .. 'lease:' .. id
  local tenant, labels, terms, reserved = unpack(redis.call('HMGET', key, 'tenant', 'labels', 'terms', 'reserved'))
  if not tenant then return nil end
  if not reserved then
    local held = redis.call('HMGET', key, 'held', 'held_spend')
    reserved = struct.pack(RESERVED, held[1], packed(money(held[2])))
  end
  local held, held_spend = struct.unpack(RESERVED, reserved)
  local lease = {id = id, key = key, labels = labels, held = held, held_spend = held_spend}
  return lease, terms and load_for_terms(tenant, terms) or load_for(tenant, labels)
end

function operations.limit_status(tenant, key_id) return grant_reply(0, load_account(tenant, key_id)) end

function operations.admit(id, tenant, lease_json, labels, packed_terms, prompt, wanted)
  prompt = tonumber(prompt)
  local opened, account = load_lease(id)
  if opened then return grant_reply(opened.held - prompt, account) end  -- a retry by the client library
  account = load_for_terms(tenant, packed_terms)
  local terms = account.terms
  local requests_left, tokens_left, spend_left = least_remaining(account)
  local prompt_spend = (terms.input < terms.cached and terms.cached or terms.input) * prompt
  spend_left = spend_left and spend_left - prompt_spend
  if not account.active or requests_left < 1 or tokens_left <= prompt or (spend_left and spend_left < terms.output) then
    return grant_reply(0, account)
  end
  local tokens = grant_size(tonumber(wanted), tokens_left - prompt, spend_left, terms.output)
  local spend = prompt_spend + terms.output * tokens
  reserve(account, 1, prompt + tokens, spend)
  redis.call(
    'HSET', PREFIX .. 'lease:' .. id, 'lease', lease_json, 'tenant', tenant, 'labels', labels, 'terms', packed_terms,
    'reserved', struct.pack(RESERVED, prompt + tokens, packed(spend)), 'prompt', '0', 'cached', '0', 'completion', '0')
  extend_lease(id)
  return grant_reply(tokens, account, save_meters(account))
end

function operations.renew(id, prompt, cached, completion, wanted)
  local lease, account = load_lease(id)
  if not lease then return false end
  local tokens, price = 0, account.terms.output
  if account.active then
    local _, tokens_left, spend_left = least_remaining(account)
    tokens = grant_size(tonumber(wanted), tokens_left, spend_left, price)
  end
  local spend = price * tokens
  reserve(account, 0, tokens, spend)
  local reserved = struct.pack(RESERVED, lease.held + tokens, packed_plus(lease.held_spend, spend))
  redis.call('HSET', lease.key, 'reserved', reserved, 'prompt', prompt, 'cached', cached, 'completion', completion)
  extend_lease(id)
  return grant_reply(tokens, account, tokens > 0 and save_meters(account))
end
