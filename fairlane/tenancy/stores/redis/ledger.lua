-- Billing: settling a lease writes the request's record. It uses meter.lua's and rollups.lua's functions, so that the
-- record, its sums, the meters and the lease change in one atomic call.
--
--   ledger, ledger:TENANT   streams of records; a record has the same cursor in both
--   settled:REQUEST         the cursor of a request's record
--   backdated:TENANT        hash of an hour's start to "FIRST LAST", the cursors of its backdated records
--   state                   hash of the number of records written, the last cursor's time, the last backdated record's
--                           cursor, and the last reap's time
--
-- A cursor is "TIME-NUMBER" and must increase. After the clock is set back it keeps the latest time that it had, so a
-- record is backdated: it has its own, earlier time in the field `finished`.

local function append_record(account, id, record, finished_ms)
  local last_ms, records = unpack(redis.call('HMGET', PREFIX .. 'state', 'last_ms', 'records'))
  local cursor_ms = math.max(finished_ms, tonumber(last_ms) or 0)
  last_ms, records, commits = text(cursor_ms), text((records or 0) + 1), commits + 1
  local cursor = last_ms .. '-' .. records
  record.finished = finished_ms < cursor_ms and text(finished_ms) or nil
  if record.finished then
    local key, hour = PREFIX .. 'backdated:' .. account.tenant, text(finished_ms - finished_ms % HOUR_MS)
    redis.call('HSET', key, hour, string.match(redis.call('HGET', key, hour) or cursor, '%S+') .. ' ' .. cursor)
    redis.call('HSET', PREFIX .. 'state', 'last_backdated', cursor)
  end
  local body = cjson.encode(record)  -- its numbers are strings, which cjson cannot round
  redis.call('HSET', PREFIX .. 'state', 'last_ms', last_ms, 'records', records, 'commits', text(commits))
  redis.call('XADD', PREFIX .. 'ledger', cursor, 'record', body)
  redis.call('XADD', PREFIX .. 'ledger:' .. account.tenant, cursor, 'record', body)
  redis.call('SET', PREFIX .. 'settled:' .. id, cursor)
  count_record(account, record, finished_ms, 1)
end

local function is_after(cursor, other)
  local ms, number = string.match(cursor, '(%d+)-(%d+)')
  local other_ms, other_number = string.match(other, '(%d+)-(%d+)')
  return ms == other_ms and tonumber(number) > tonumber(other_number) or tonumber(ms) > tonumber(other_ms)
end

local function day_of_request(id) return tonumber(string.match(id, '^req_00000(%x%x%x%x%x)') or '', 16) end

-- The cursor and body of a request's record, or 'moved' if only PostgreSQL can tell. moves.lua lists the keys.
function operations.find_record(id)
  local cursor = redis.call('GET', PREFIX .. 'settled:' .. id)
  if cursor then return {cursor, redis.call('XRANGE', PREFIX .. 'ledger', cursor, cursor)[1][2][2]} end
  local is_recent = (day_of_request(id) or 0) >= math.floor(now / DAY_MS) - 1
  if is_recent then return redis.call('GET', PREFIX .. 'moved:' .. id) and 'moved' end
  return redis.call('HGET', PREFIX .. 'moves', 'moved') and 'moved'
end

-- Replaces a record, which may have been copied or moved to PostgreSQL, with one that costs nothing.
local function refund(id, cursor, record, finished_ms)
  local account = load_for(record.tenant, record.labels)
  redis.call('XDEL', PREFIX .. 'ledger', cursor)
  redis.call('XDEL', PREFIX .. 'ledger:' .. account.tenant, cursor)
  count_record(account, record, finished_ms, -1)
  record.outcome, record.prompt, record.cached, record.completion = 'failed', '0', '0', '0'
  append_record(account, id, record, now)
  save_meters(account)
  if not is_after(cursor, redis.call('HGET', PREFIX .. 'moves', 'offered') or '0-0') then
    redis.call('HSET', PREFIX .. 'refunded', cursor, redis.call('GET', PREFIX .. 'settled:' .. id))
    redis.call('HINCRBY', PREFIX .. 'moves', 'refunds', 1)
  end
end

-- For a lease that is released already. Only 'failed' changes anything: it refunds the earlier record.
local function settle_again(id, outcome)
  local found = operations.find_record(id)
  if found == 'moved' then return found end
  if not found then return outcome == '' or outcome == 'failed' end
  local cursor, record = found[1], cjson.decode(found[2])
  if outcome ~= 'failed' or record.outcome == 'failed' then return outcome == record.outcome end
  refund(id, cursor, record, finished_ms_of(cursor, record))
  return true
end

-- An empty outcome leaves no record. Details, if there are any, take the place of the lease's.
function operations.settle(id, outcome, prompt, cached, completion, details)
  local lease, account = load_lease(id)
  if not lease then return settle_again(id, outcome) end
  if outcome ~= '' then
    append_record(account, id, {
      tenant = account.tenant, lease = redis.call('HGET', PREFIX .. 'lease:' .. id, 'lease'), labels = lease.labels,
      outcome = outcome, prompt = prompt, cached = cached, completion = completion, details = details}, now)
  end
  release(account, lease, outcome ~= '' and 1 or 0, prompt + completion)
  save_meters(account)
  return true
end

function operations.post(token, changes, audit_entry, tenant, debit, record)
  if was_swapped(token) then return 'done' end
  if free_balance(load_account(tenant, '')) < money(debit) then return 'insufficient' end
  if not operations.swap(token, changes, audit_entry) then return 'conflict' end
  if record then
    record = cjson.decode(record)
    local account = load_for(tenant, record.labels)
    append_record(account, cjson.decode(record.lease).request_id, record, now)
    save_meters(account)
  end
  return 'done'
end

-- Replicas reap every second. After a long gap the clock has jumped ahead, or Redis was away, so an expired lease's
-- request may be alive. After a jump back, a lease would last too long. Either kind starts its time again.
local function restart_mistimed_leases()
  local after_gap = now - (tonumber(redis.call('HGET', PREFIX .. 'state', 'reaped_ms')) or now) > 2 * LEASE_MS
  local expires_ms = text(now + LEASE_MS)
  local lowest = after_gap and '-inf' or '(' .. expires_ms
  for _, id in ipairs(redis.call('ZRANGE', PREFIX .. 'leases', lowest, '+inf', 'BYSCORE')) do
    redis.call('ZADD', PREFIX .. 'leases', expires_ms, id)
  end
  redis.call('HSET', PREFIX .. 'state', 'reaped_ms', text(now))
end

function operations.reap(max_leases)
  restart_mistimed_leases()
  local expired = redis.call('ZRANGE', PREFIX .. 'leases', '-inf', text(now), 'BYSCORE', 'LIMIT', 0, max_leases)
  for _, id in ipairs(expired) do
    local stored = redis.call('HMGET', PREFIX .. 'lease:' .. id, 'labels', 'prompt', 'cached', 'completion')
    operations.settle(id, cjson.decode(stored[1])[3] ~= '$BATCH_TIER' and 'interrupted' or '', unpack(stored, 2))
  end
  return #expired
end

-- Skips a request whose record is here, and ends one's lease. The sums may have a record that was lost already.
function operations.import_records(rows)
  for _, row in ipairs(cjson.decode(rows)) do
    local id, record, finished_ms, is_in_sums = unpack(row)
    if not redis.call('GET', PREFIX .. 'settled:' .. id) then
      operations.settle(id, '', 0, 0, 0)
      local account = load_for(record.tenant, record.labels)
      append_record(account, id, record, finished_ms)
      if is_in_sums then count_record(account, record, finished_ms, -1) end
      save_meters(account)
    end
  end
  return true
end

function operations.backdated(tenant, hour) return redis.call('HGET', PREFIX .. 'backdated:' .. tenant, hour) end

function operations.last_backdated() return redis.call('HGET', PREFIX .. 'state', 'last_backdated') end
