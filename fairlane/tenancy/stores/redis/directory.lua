-- Documents and the audit log.
--
--   documents:KIND   hash of name to body
--   tenant_ids       sorted set, for paging
--   audit            stream of entries, each with `changed`: a JSON list of the kind and name of its documents
--   swapped:TOKEN    exists for a while after a swap, so that a repeat of the call has the same reply

local SWAPPED_TTL_S = 600

-- The arguments are a kind and a name for each.
function operations.get_many(...)
  local names, bodies = {...}, {}
  for index = 1, #names / 2 do bodies[index] = read_body(names[2 * index - 1], names[2 * index]) end
  return bodies
end

-- For a cache that was right at the audit entry `cursor`. Returns the audit log's end, the `changed` of each later
-- entry, and the documents. In place of the list it returns false if the entry is gone, or is `limit` or more behind.
function operations.get_with_changes(cursor, limit, ...)
  local changed = cursor == audit_end and {}
  if not changed and cursor ~= '' then
    local entries = redis.call('XRANGE', PREFIX .. 'audit', cursor, '+', 'COUNT', limit)
    if #entries > 0 and entries[1][1] == cursor and entries[#entries][1] == audit_end then
      changed = {}
      for index = 2, #entries do changed[index - 1] = entries[index][2][4] or '[]' end
    end
  end
  return {audit_end, changed, operations.get_many(...)}
end

function operations.tenant_page(after, limit)
  local ids = redis.call('ZRANGE', PREFIX .. 'tenant_ids', '(' .. after, '+', 'BYLEX', 'LIMIT', 0, limit)
  return #ids > 0 and redis.call('HMGET', PREFIX .. 'documents:tenant', unpack(ids)) or {}
end

local function was_swapped(token) return redis.call('GET', PREFIX .. 'swapped:' .. token) end

-- A change of a plan, which is rare, has every scope's rules compiled again.
local function drop_rules(kind, name)
  if kind == 'plan' then redis.call('DEL', PREFIX .. 'rules') end
  local scope = ({tenant = 'tenant ', credited = 'tenant ', budget = 'key '})[kind]
  if scope then redis.call('HDEL', PREFIX .. 'rules', scope .. name) end
end

function operations.swap(token, changes, audit_entry)
  if was_swapped(token) then return true end
  changes = cjson.decode(changes)
  for _, change in ipairs(changes) do
    local kind, name, old = unpack(change)
    if (read_body(kind, name) or cjson.null) ~= old then return false end
  end
  local changed = {}
  for index, change in ipairs(changes) do
    local kind, name, _, new = unpack(change)
    redis.call('HSET', PREFIX .. 'documents:' .. kind, name, new)
    if kind == 'tenant' then redis.call('ZADD', PREFIX .. 'tenant_ids', 0, name) end
    drop_rules(kind, name)
    changed[index] = {kind, name}
  end
  changed = #changed > 0 and cjson.encode(changed) or '[]'
  audit_end = redis.call('XADD', PREFIX .. 'audit', '*', 'entry', audit_entry, 'changed', changed)
  redis.call('HSET', PREFIX .. 'state', 'audit_end', audit_end)
  redis.call('SET', PREFIX .. 'swapped:' .. token, 1, 'EX', SWAPPED_TTL_S)
  count_commit()
  return true
end
