-- Redis's side of moving records to PostgreSQL. mover.py has the protocol. Sums stay here; records and indexes leave.
--
--   moves           hash of `id`, which the database also has; the cursors `offered` and `moved`; `fewest`, the fewest
--                   records that Redis has held since the first move; and `refunds`, which counts those of offered records
--   refunded        hash of an offered record's cursor to its refund's, until the refund has moved too
--   moved:REQUEST   exists for a moved record while its dated request id is recent; see tenancy/request_ids.py

local MOVES, REFUNDED = PREFIX .. 'moves', PREFIX .. 'refunded'

local function last_cursor()
  local last = redis.call('XREVRANGE', PREFIX .. 'ledger', '+', '-', 'COUNT', 1)[1]
  return last and last[1] or redis.call('HGET', MOVES, 'moved') or '0-0'
end

local function number_of(cursor) return tonumber(string.match(cursor or '0-0', '%-(%d+)')) end

local function records_held() return number_of(last_cursor()) - number_of(redis.call('HGET', MOVES, 'moved')) end

-- With the sums come the id, the last moved cursor, the count of refunds, and the hash `refunded`.
function operations.sum_unmoved_records(...)
  local id, moved, refunds = unpack(redis.call('HMGET', MOVES, 'id', 'moved', 'refunds'))
  return {{id, moved, refunds or '0', redis.call('HGETALL', REFUNDED)}, operations.sum_records(...)}
end

function operations.last_cursor() return last_cursor() end

-- The records held, the fewest, and Redis's report of its memory if this user may have it.
function operations.ledger_size()
  local exists, is_allowed = pcall(redis.acl_check_cmd, 'INFO', 'memory')
  local memory = exists and is_allowed and redis.pcall('INFO', 'memory')
  return {records_held(), redis.call('HGET', MOVES, 'fewest'), type(memory) == 'string' and memory or ''}
end

function operations.name_ledger(id)
  if not redis.call('HGET', MOVES, 'id') then redis.call('HSET', MOVES, 'id', id) end
  return redis.call('HGET', MOVES, 'id')
end

-- Lets the database copy the records up to a cursor. Returns how far it may, and the hash `refunded`. Returns false if
-- the database has copied more than was ever offered, which means that Redis has lost data.
function operations.offer(copied, wanted)
  local offered, last = redis.call('HGET', MOVES, 'offered') or '0-0', last_cursor()
  if is_after(copied, offered) then return false end
  if not redis.call('HGET', MOVES, 'moved') then redis.call('HSET', MOVES, 'fewest', text(records_held())) end
  if is_after(wanted, last) then wanted = last end
  if is_after(wanted, offered) then redis.call('HSET', MOVES, 'offered', wanted) end
  return {wanted, redis.call('HGETALL', REFUNDED)}
end

function operations.declare_loss() return redis.call('HSET', PREFIX .. 'state', 'lost', 1) end

local function drop_indexes(last, requests)
  local keys, dropped = {}, {}
  for index, id in ipairs(requests.ids) do keys[index] = PREFIX .. 'settled:' .. id end
  for index, cursor in ipairs(redis.call('MGET', unpack(keys))) do
    if cursor and (cursor == requests.cursors[index] or not is_after(cursor, last)) then dropped[#dropped + 1] = keys[index] end
  end
  if #dropped > 0 then redis.call('DEL', unpack(dropped)) end
  for _, id in ipairs(requests.dated_ids) do
    local left_ms = ((day_of_request(id) or 0) + 2) * DAY_MS + HOUR_MS - now
    if left_ms > 0 then redis.call('SET', PREFIX .. 'moved:' .. id, 1, 'PX', text(left_ms)) end
  end
end

-- Deletes the records that the database has committed: those after one cursor, up to another.
function operations.drop_moved(id, after, last, requests)
  local own_id, offered, moved = unpack(redis.call('HMGET', MOVES, 'id', 'offered', 'moved'))
  moved = moved or '0-0'
  if own_id ~= id or is_after(last, offered or '0-0') or is_after(after, moved) or not is_after(last, moved) then return end
  requests = cjson.decode(requests)
  local first_kept = string.match(last, '%d+') .. '-' .. text(number_of(last) + 1)
  redis.call('HSET', MOVES, 'moved', last)
  redis.call('XTRIM', PREFIX .. 'ledger', 'MINID', first_kept)
  for _, tenant in ipairs(requests.tenants) do redis.call('XTRIM', PREFIX .. 'ledger:' .. tenant, 'MINID', first_kept) end
  if #requests.ids > 0 then drop_indexes(last, requests) end
  local refunded = redis.call('HGETALL', REFUNDED)
  for index = 1, #refunded, 2 do
    if not is_after(refunded[index + 1], last) then redis.call('HDEL', REFUNDED, refunded[index]) end
  end
  redis.call('HSET', MOVES, 'fewest', text(math.min(records_held(), redis.call('HGET', MOVES, 'fewest'))))
end

-- Returns false if there has been a refund since the caller read their count, as it may be this one.
function operations.refund_moved(refunds, id, cursor, record, finished_ms)
  if (redis.call('HGET', MOVES, 'refunds') or '0') ~= refunds then return false end
  refund(id, cursor, cjson.decode(record), tonumber(finished_ms))
  return true
end
