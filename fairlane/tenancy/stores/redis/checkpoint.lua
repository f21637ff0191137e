-- A renewal that reserves nothing, and so needs no meter. meter.lua lists the keys.

local LEASE_MS = $LEASE_MS

local function extend_lease(id) redis.call('ZADD', PREFIX .. 'leases', text(now + LEASE_MS), id) end

-- False if the lease has been settled.
function operations.checkpoint(id, prompt, cached, completion)
  local key = PREFIX .. 'lease:' .. id
  if redis.call('EXISTS', key) == 0 then return false end
  redis.call('HSET', key, 'prompt', prompt, 'cached', cached, 'completion', completion)
  extend_lease(id)
  return true
end
