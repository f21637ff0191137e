-- The rules of a scope: what the meter needs from its documents. They are worked out once, and kept until directory.lua
-- changes one of those documents.
--
--   rules   hash of "tenant ID" or "key ID" to the MessagePack values that `compile_rules` returns

-- Returns the rules as JSON for the caller, the key whose limits apply next, whether the tenant is active, its billing
-- day and its credits, the sizes of the two buckets, and for each limit its unit, counter, whether it is a quota, and size.
local function compile_rules(kind, name)
  local LIMITS = {$LIMITS}

  local function read_document(kind, name)
    local body = read_body(kind, name)
    return body and cjson.decode(body)
  end

  -- The tenant's document, with the settings of its plan that it does not override. See tenancy/plans.py.
  local function read_tenant(id)
    local tenant = read_document('tenant', id)
    local plan = tenant and given(tenant.plan) and read_document('plan', tenant.plan)
    if plan then
      for _, name in ipairs(given(tenant.overrides) or {}) do plan.settings[name] = nil end
      plan.settings.suspended = tenant.suspended or plan.settings.suspended
      for name, value in pairs(plan.settings) do
        local limit = string.match(name, '^limits%.(.*)')
        if limit then tenant.limits[limit] = value else tenant[name] = value end
      end
    end
    return tenant or {limits = {}, deleted = true}
  end

  local is_tenant = kind == 'tenant'
  local owner = is_tenant and read_tenant(name) or read_document('budget', name) or {limits = {}}
  local shown = {key_id = is_tenant and '' or name, limits = {}, prepaid = owner.prepaid}
  shown.active, shown.credited = not (owner.suspended or owner.deleted), is_tenant and read_document('credited', name) or nil
  local limits = {}
  for limit_name, limit in pairs(owner.limits) do
    local of = LIMITS[limit_name]
    if given(limit) and not of then -- the gateway enforces it
      shown.limits[limit_name] = text(limit)
    elseif given(limit) then
      shown.limits[limit_name] = of.unit == 'spend' and limit or text(limit)
      for _, value in ipairs({of.unit, of.counter, of.is_quota, of.unit == 'spend' and packed(money(limit)) or limit}) do
        table.insert(limits, value)
      end
    end
  end
  return cjson.encode(shown), given(owner.parent) or '', shown.active, owner.billing_day or 1,
    packed(money(shown.credited and shown.credited.total or '0')),
    given(owner.limits.requests_per_minute) or false, given(owner.limits.tokens_per_minute) or false, limits
end

local function save_rules(kind, name)
  local rules = cmsgpack.pack(compile_rules(kind, name))
  redis.call('HSET', PREFIX .. 'rules', kind .. ' ' .. name, rules)
  return rules
end
