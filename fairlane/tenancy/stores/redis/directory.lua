-- Documents and the audit log.
--
--   documents:KIND   hash of name to body
--   tenant_ids       sorted set, for paging
--   audit            stream of entries
--   swapped:TOKEN    exists for a while after a swap, so that a repeat of the call has the same reply
--   state            hash of the last audit entry's cursor

local SWAPPED_TTL_S = 600

function operations.get(kind, name) return redis.call('HGET', PREFIX .. 'documents:' .. kind, name) end

local function read_document(kind, name)
  local body = operations.get(kind, name)
  return body and cjson.decode(body)
end

-- The arguments are a kind and a name for each.
function operations.get_many(...)
  local names, bodies = {...}, {}
  for index = 1, #names / 2 do bodies[index] = operations.get(names[2 * index - 1], names[2 * index]) end
  return bodies
end

function operations.tenant_page(after, limit)
  local ids = redis.call('ZRANGE', PREFIX .. 'tenant_ids', '(' .. after, '+', 'BYLEX', 'LIMIT', 0, limit)
  return #ids > 0 and redis.call('HMGET', PREFIX .. 'documents:tenant', unpack(ids)) or {}
end

function operations.audit_end() return redis.call('HGET', PREFIX .. 'state', 'audit_end') end

local function was_swapped(token) return redis.call('GET', PREFIX .. 'swapped:' .. token) end

function operations.swap(token, changes, audit_entry)
  if was_swapped(token) then return true end
  changes = cjson.decode(changes)
  for _, change in ipairs(changes) do
    local kind, name, old = unpack(change)
    if (redis.call('HGET', PREFIX .. 'documents:' .. kind, name) or cjson.null) ~= old then return false end
  end
  for _, change in ipairs(changes) do
    local kind, name, _, new = unpack(change)
    redis.call('HSET', PREFIX .. 'documents:' .. kind, name, new)
    if kind == 'tenant' then redis.call('ZADD', PREFIX .. 'tenant_ids', 0, name) end
  end
  redis.call('HSET', PREFIX .. 'state', 'audit_end', redis.call('XADD', PREFIX .. 'audit', '*', 'entry', audit_entry))
  redis.call('SET', PREFIX .. 'swapped:' .. token, 1, 'EX', SWAPPED_TTL_S)
  count_commit()
  return true
end
