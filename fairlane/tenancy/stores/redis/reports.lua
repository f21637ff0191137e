-- Reads the sums that rollups.lua keeps, and sums records, in pages.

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
