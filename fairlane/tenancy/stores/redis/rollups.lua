-- The sums of the ledger's records, and reading them back in pages.
--
--   periods:PERIOD_MS:TENANT         sorted set of the starts of the hours or days that have rollups
--   periods:PERIOD_MS:TENANT:START   hash of "COLUMN OUTCOME LABELS" to a sum; COLUMN numbers Counts' fields from 1
--   sums:TENANT                      sorted set of "DAY_START OUTCOME LABELS", a line break and a user. With no tenant, of
--                                    all records, without their keys and users
--   sums:TENANT:counts               hash of each of those to its Counts, with spaces between
--   last_uses:TENANT                 hash of a key's id to the time of its latest record

local function finished_ms_of(cursor, record) return tonumber(record.finished or string.match(cursor, '%d+')) end

local function day_prefix(ms) return string.format('%015.0f', ms - ms % DAY_MS) end

local function add_daily_sum(tenant, member, counts)
  local key, sums = PREFIX .. 'sums:' .. tenant, {}
  local stored = redis.call('HGET', key .. ':counts', member)
  if not stored then redis.call('ZADD', key, 0, member) end
  for sum in string.gmatch(stored or '0 0 0 0', '%S+') do table.insert(sums, text(sum + counts[#sums + 1])) end
  redis.call('HSET', key .. ':counts', member, table.concat(sums, ' '))
end

-- Adds a record to the meters' quotas and to the sums. With a sign of -1, subtracts it.
local function count_record(account, record, finished_ms, sign)
  local prompt, cached, completion = tonumber(record.prompt), tonumber(record.cached), tonumber(record.completion)
  add_billed(account, sign * (prompt + completion), cost_of(account.terms, prompt, cached, completion) * sign, finished_ms)
  local counts = {sign, sign * prompt, sign * cached, sign * completion}
  for _, period in ipairs({HOUR_MS, DAY_MS}) do
    local index = PREFIX .. 'periods:' .. period .. ':' .. account.tenant
    local start = text(finished_ms - finished_ms % period)
    redis.call('ZADD', index, start, start)
    for column, count in ipairs(counts) do
      if count ~= 0 then
        redis.call('HINCRBY', index .. ':' .. start, column .. ' ' .. record.outcome .. ' ' .. record.labels, text(count))
      end
    end
  end
  local group = day_prefix(finished_ms) .. ' ' .. record.outcome .. ' '
  add_daily_sum('', group .. string.gsub(record.labels, '^%["[^"]*"', '[""') .. '\n', counts)
  local user = cjson.decode(record.lease).user
  if user then add_daily_sum(account.tenant, group .. record.labels .. '\n' .. user, counts) end
  local last_uses = PREFIX .. 'last_uses:' .. account.tenant
  if finished_ms > (tonumber(redis.call('HGET', last_uses, account.key_id)) or 0) then
    redis.call('HSET', last_uses, account.key_id, text(finished_ms))
  end
end

-- Sums the records that finished in a range of time, among one page of a range of cursors: those backdated to an hour,
-- or with 0 those that are not. Returns a full page's last cursor, and JSON rows of hour, labels, outcome, Counts and user.
function operations.sum_records(tenant, first, last, limit, backdated_hour, start_ms, end_ms, by_user)
  local entries, groups, rows = redis.call('XRANGE', PREFIX .. 'ledger:' .. tenant, first, last, 'COUNT', limit), {}, {}
  backdated_hour, start_ms, end_ms = tonumber(backdated_hour), tonumber(start_ms), tonumber(end_ms)
  for _, entry in ipairs(entries) do
    local record = cjson.decode(entry[2][2])
    local ms = finished_ms_of(entry[1], record)
    local hour = ms - ms % HOUR_MS
    if (record.finished and hour or 0) == backdated_hour and start_ms <= ms and ms < end_ms then
      groups[hour] = groups[hour] or {}
      local user = by_user == '1' and cjson.decode(record.lease).user or ''
      local name = record.outcome .. record.labels .. user
      if not groups[hour][name] then
        groups[hour][name] = {text(hour), record.labels, record.outcome, 0, 0, 0, 0, user}
        table.insert(rows, groups[hour][name])
      end
      local row = groups[hour][name]
      row[4], row[5] = row[4] + 1, row[5] + record.prompt
      row[6], row[7] = row[6] + record.cached, row[7] + record.completion
    end
  end
  return {#entries == tonumber(limit) and entries[#entries][1], cjson.encode(rows)}
end

-- One page of the stored rollups. Returns its last period's start, and JSON rows like those above.
function operations.read_rollups(tenant, period_ms, first, last, limit)
  local index, rows, start = PREFIX .. 'periods:' .. period_ms .. ':' .. tenant, {}, false
  for _, period in ipairs(redis.call('ZRANGE', index, first, last, 'BYSCORE', 'LIMIT', 0, limit)) do
    local sums, groups = redis.call('HGETALL', index .. ':' .. period), {}
    for field = 1, #sums, 2 do
      local column, name, outcome, labels = string.match(sums[field], '^(%d) ((%S+) (.*))')
      if not groups[name] then
        groups[name] = {period, labels, outcome, 0, 0, 0, 0, ''}
        table.insert(rows, groups[name])
      end
      groups[name][3 + column] = sums[field + 1]
    end
    start = period
    if #rows >= tonumber(limit) then break end
  end
  return {start, cjson.encode(rows)}
end

-- One page of the daily sums, after a member or a day's start. Returns its last member, and JSON rows like those above.
function operations.read_daily_sums(tenant, after, end_ms, limit)
  local key, rows = PREFIX .. 'sums:' .. tenant, {}
  local members = redis.call('ZRANGE', key, '(' .. after, '(' .. day_prefix(tonumber(end_ms)), 'BYLEX', 'LIMIT', 0, limit)
  for index, counts in ipairs(#members > 0 and redis.call('HMGET', key .. ':counts', unpack(members)) or {}) do
    local start, outcome, labels, user = string.match(members[index], '^(%d+) (%S+) ([^\n]*)\n(.*)')
    local requests, prompt, cached, completion = string.match(counts, '(%S+) (%S+) (%S+) (%S+)')
    rows[index] = {text(tonumber(start)), labels, outcome, requests, prompt, cached, completion, user}
  end
  return {members[#members] or false, cjson.encode(rows)}
end
