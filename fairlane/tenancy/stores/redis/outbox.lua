-- Webhooks' messages.
--
--   outbox:WEBHOOK           hash of a message's id to its JSON
--   outbox:WEBHOOK:created   sorted set of the ids, by the time of creation
--   outbox:WEBHOOK:due       sorted set of those that are still to be sent, by the time of the next attempt
--   outbox_cursors           hash of a webhook's id to a ledger cursor

local function put_message(key, body)
  local message = cjson.decode(body)
  redis.call('HSET', key, message.id, body)
  redis.call('ZADD', key .. ':created', text(message.created_ms), message.id)
  if given(message.due_ms) then
    redis.call('ZADD', key .. ':due', text(message.due_ms), message.id)
  else
    redis.call('ZREM', key .. ':due', message.id)
  end
end

local function has_message(key, body) return redis.call('HGET', key, cjson.decode(body).id) end

local function read_messages(key, ids) return #ids > 0 and redis.call('HMGET', key, unpack(ids)) or {} end

function operations.outbox_add(webhook, cursor, ...)
  local key = PREFIX .. 'outbox:' .. webhook
  for _, body in ipairs({...}) do
    if not has_message(key, body) then put_message(key, body) end
  end
  if cursor ~= '' then redis.call('HSET', PREFIX .. 'outbox_cursors', webhook, cursor) end
end

function operations.outbox_cursor(webhook) return redis.call('HGET', PREFIX .. 'outbox_cursors', webhook) end

function operations.outbox_update(webhook, body)
  if has_message(PREFIX .. 'outbox:' .. webhook, body) then put_message(PREFIX .. 'outbox:' .. webhook, body) end
end

function operations.outbox_due(webhook, now_ms, limit)
  local key = PREFIX .. 'outbox:' .. webhook
  return read_messages(key, redis.call('ZRANGE', key .. ':due', '-inf', now_ms, 'BYSCORE', 'LIMIT', 0, limit))
end

function operations.outbox_latest(webhook, limit)
  local key = PREFIX .. 'outbox:' .. webhook
  return read_messages(key, redis.call('ZRANGE', key .. ':created', 0, limit - 1, 'REV'))
end

-- Returns how many it deleted.
function operations.outbox_prune(webhook, before_ms, limit)
  local key = PREFIX .. 'outbox:' .. webhook
  local ids = redis.call('ZRANGE', key .. ':created', '-inf', '(' .. before_ms, 'BYSCORE', 'LIMIT', 0, limit)
  if #ids > 0 then
    redis.call('HDEL', key, unpack(ids))
    redis.call('ZREM', key .. ':created', unpack(ids))
    redis.call('ZREM', key .. ':due', unpack(ids))
  end
  return #ids
end
