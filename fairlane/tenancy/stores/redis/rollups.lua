-- What the end of a request changes besides the ledger: its lease, its meters, and the sums of the records.
--
--   periods:PERIOD_MS:TENANT         sorted set of the starts of the hours or days that have rollups
--   periods:PERIOD_MS:TENANT:START   hash of "COLUMN OUTCOME LABELS" to a sum; COLUMN numbers Counts' fields from 1
--   sums:TENANT                      sorted set of "DAY_START OUTCOME LABELS", a line break and a user. With no tenant, of
--                                    all records, without their keys and users
--   sums:TENANT:counts               hash of each of those to its Counts, with spaces between
--   last_uses:TENANT                 hash of a key's id to the time of its latest record

local function finished_ms_of(cursor, record) return tonumber(record.finished or string.match(cursor, '%d+')) end

local function day_prefix(ms) return string.format('%015.0f', ms - ms % DAY_MS) end

-- Deletes a lease, and returns to the meters what the request did not use. The caller saves them.
local function release(account, lease, used_requests, used_tokens)
  local spend = NO_MONEY - unpacked(lease.held_spend)
  for _, scope in ipairs(account.scopes) do
    scope.reserved_tokens, scope.reserved_spend = scope.reserved_tokens - lease.held, packed_plus(scope.reserved_spend, spend)
    if account.is_rate_limited then
      scope.open_requests = scope.open_requests - 1
      scope.request_debt = math.max(0, scope.request_debt - (1 - used_requests))
      scope.token_debt = math.max(0, scope.token_debt - (lease.held - used_tokens))
    end
  end
  redis.call('DEL', lease.key)
  redis.call('ZREM', PREFIX .. 'leases', lease.id)
end

-- Counts a record against the quotas. Negative amounts are a refund. The caller saves the meters.
local function add_billed(account, tokens, spend, finished_ms)
  local day, today = day_of(finished_ms), day_of(now)
  local is_this_month = day == today
    or billing_month_of(day, account.billing_day) == billing_month_of(today, account.billing_day)
  for _, scope in ipairs(account.scopes) do
    if day == today then
      scope.day_tokens, scope.day_spend = scope.day_tokens + tokens, packed_plus(scope.day_spend, spend)
    else
      local key = PREFIX .. 'days:' .. account.tenant .. '/' .. scope.key_id
      local day_tokens, day_spend = parse_day(redis.call('HGET', key, day))
      redis.call('HSET', key, day, text(day_tokens + tokens) .. ' ' .. money_text(day_spend + spend))
    end
    if is_this_month then
      scope.month_tokens, scope.month_spend = scope.month_tokens + tokens, packed_plus(scope.month_spend, spend)
    end
    if account.terms.prepaid then scope.prepaid_spend = packed_plus(scope.prepaid_spend, spend) end
  end
end

local function add_daily_sum(tenant, member, counts)
  local key = PREFIX .. 'sums:' .. tenant
  local stored = redis.call('HGET', key .. ':counts', member)
  if not stored then redis.call('ZADD', key, 0, member) end
  local requests, prompt, cached, completion = string.match(stored or '0 0 0 0', '(%S+) (%S+) (%S+) (%S+)')
  redis.call('HSET', key .. ':counts', member, string.format(
    '%.0f %.0f %.0f %.0f', requests + counts[1], prompt + counts[2], cached + counts[3], completion + counts[4]))
end

-- `fields` and `counts` are text, by column.
local function add_rollup(tenant, period_ms, start, fields, counts)
  local index = PREFIX .. 'periods:' .. period_ms .. ':' .. tenant
  local key = index .. ':' .. start
  if redis.call('HINCRBY', key, fields[1], counts[1]) == 1 then redis.call('ZADD', index, start, start) end
  for column = 2, 4 do
    if counts[column] ~= '0' then redis.call('HINCRBY', key, fields[column], counts[column]) end
  end
end

-- Adds a record to the meters' quotas and to the sums. With a sign of -1, subtracts it.
local function count_record(account, record, finished_ms, sign)
  local prompt, cached, completion = tonumber(record.prompt), tonumber(record.cached), tonumber(record.completion)
  local cost, counts = cost_of(account.terms, prompt, cached, completion), {'1', record.prompt, record.cached, record.completion}
  if sign < 0 then
    cost = NO_MONEY - cost
    for column, count in ipairs(counts) do counts[column] = text(0 - count) end
  end
  add_billed(account, sign * (prompt + completion), cost, finished_ms)
  local name = record.outcome .. ' ' .. record.labels
  local fields = {'1 ' .. name, '2 ' .. name, '3 ' .. name, '4 ' .. name}
  add_rollup(account.tenant, '$HOUR_MS', text(finished_ms - finished_ms % HOUR_MS), fields, counts)
  add_rollup(account.tenant, '$DAY_MS', text(finished_ms - finished_ms % DAY_MS), fields, counts)
  local group = day_prefix(finished_ms) .. ' ' .. record.outcome .. ' '
  add_daily_sum('', group .. '[""' .. string.match(record.labels, '^%["[^"]*"(.*)') .. '\n', counts)
  local user = string.find(record.lease, '"user"', 1, true) and cjson.decode(record.lease).user
  if user then add_daily_sum(account.tenant, group .. record.labels .. '\n' .. user, counts) end
  local last_uses = PREFIX .. 'last_uses:' .. account.tenant
  if finished_ms > (tonumber(redis.call('HGET', last_uses, account.key_id)) or 0) then
    redis.call('HSET', last_uses, account.key_id, text(finished_ms))
  end
end
