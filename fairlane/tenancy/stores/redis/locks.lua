-- Locks, the replica registry, and the service that the fleet has done for each flow.
--
--   claim:NAME   "TIME_MS TTL_MS HOLDER" of the lock's last claim, with an expiry
--   replicas     hash of a replica's id to "EXPIRY_MS BODY"
--   service:FLOW      a flow's service on all replicas, with an expiry
--   service-call:ID   the number of a replica's last call that added to those, with an expiry

local MAX_HEARTBEAT_MS = 10 * MINUTE_MS  -- an entry that would last longer was written before the clock was set back

local function put_claim(key, holder, ttl_ms)
  redis.call('SET', key, text(now) .. ' ' .. ttl_ms .. ' ' .. holder, 'PX', ttl_ms)
end

function operations.claim(name, holder, ttl_ms)
  local key = PREFIX .. 'claim:' .. name
  local claim = redis.call('GET', key)
  if claim then
    local claimed_ms, held_ms, held_by = string.match(claim, '^(%d+) (%d+) (.*)')
    if not held_by then return false end
    if now < tonumber(claimed_ms) then put_claim(key, held_by, held_ms) end  -- the clock was set back
    if held_by ~= holder and now < claimed_ms + held_ms then return false end
  end
  if ttl_ms == '0' then redis.call('DEL', key) else put_claim(key, holder, ttl_ms) end
  return true
end

-- Also deletes the entries that have expired.
function operations.replicas()
  local live, entries = {}, redis.call('HGETALL', PREFIX .. 'replicas')
  for index = 1, #entries, 2 do
    local expires_ms, body = string.match(entries[index + 1], '^(%d+) (.*)')
    if tonumber(expires_ms) > now and tonumber(expires_ms) <= now + MAX_HEARTBEAT_MS then
      table.insert(live, body)
    else
      redis.call('HDEL', PREFIX .. 'replicas', entries[index])
    end
  end
  return live
end

function operations.heartbeat(id, body, ttl_ms)
  redis.call('HSET', PREFIX .. 'replicas', id, text(now + ttl_ms) .. ' ' .. body)
  operations.replicas()
  return true
end

-- After the time to live come a flow and its service, by turns.
function operations.add_service(replica, call, ttl_ms, ...)
  local given, totals = {...}, {}
  local call_key = PREFIX .. 'service-call:' .. replica
  local is_new = tonumber(call) > (tonumber(redis.call('GET', call_key)) or 0)
  if is_new then redis.call('SET', call_key, call, 'PX', ttl_ms) end
  for index = 1, #given, 2 do
    local key = PREFIX .. 'service:' .. given[index]
    local total = tonumber(redis.call('GET', key)) or 0
    if is_new and given[index + 1] ~= '0' then
      total = total + given[index + 1]
      redis.call('SET', key, text(total), 'PX', ttl_ms)
    end
    table.insert(totals, total)
  end
  return totals
end
