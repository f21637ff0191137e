-- Exact amounts of money, as fairlane/money.py has them, for a Lua that has only doubles.
--
-- An amount is five whole numbers: its floor, which may be negative, and four groups of six decimal places. That is
-- exact up to 9e15, and for factors up to 2^31. Amounts take +, -, < and <=, and * with a whole number on the right.

local GROUP, MAX_FACTOR = 1e6, 2 ^ 31
local Money = {}
local setmetatable, pack, unpack_from = setmetatable, struct.pack, struct.unpack

local function carried(a, b, c, d, e)
  local rest = e % GROUP
  d, e = d + (e - rest) / GROUP, rest
  rest = d % GROUP
  c, d = c + (d - rest) / GROUP, rest
  rest = c % GROUP
  b, c = b + (c - rest) / GROUP, rest
  rest = b % GROUP
  return a + (b - rest) / GROUP, rest, c, d, e
end

local function amount_of(a, b, c, d, e)
  a, b, c, d, e = carried(a, b, c, d, e)
  return setmetatable({a, b, c, d, e}, Money)
end

local NO_MONEY = amount_of(0, 0, 0, 0, 0)

function Money.__add(a, b)
  if b == NO_MONEY then return a end
  return amount_of(a[1] + b[1], a[2] + b[2], a[3] + b[3], a[4] + b[4], a[5] + b[5])
end

function Money.__sub(a, b)
  if b == NO_MONEY then return a end
  return amount_of(a[1] - b[1], a[2] - b[2], a[3] - b[3], a[4] - b[4], a[5] - b[5])
end

function Money.__mul(a, n)
  if a == NO_MONEY or n == 0 then return NO_MONEY end
  return amount_of(a[1] * n, a[2] * n, a[3] * n, a[4] * n, a[5] * n)
end

function Money.__lt(a, b)
  for index = 1, 5 do
    if a[index] ~= b[index] then return a[index] < b[index] end
  end
  return false
end

-- A packed amount is those five numbers in 24 bytes. meter.py reads it too.
local PACKED = '<dIIII'
local PACKED_ZERO = pack(PACKED, 0, 0, 0, 0, 0)

local function packed(a) return a == NO_MONEY and PACKED_ZERO or pack(PACKED, a[1], a[2], a[3], a[4], a[5]) end

local function unpacked(bytes)
  if bytes == PACKED_ZERO then return NO_MONEY end
  local a, b, c, d, e = unpack_from(PACKED, bytes)
  return setmetatable({a, b, c, d, e}, Money)
end

local function packed_plus(bytes, amount)
  if amount == NO_MONEY then return bytes end
  local a, b, c, d, e = unpack_from(PACKED, bytes)
  return pack(PACKED, carried(a + amount[1], b + amount[2], c + amount[3], d + amount[4], e + amount[5]))
end

-- What is left of a limit, which is never less than nothing. All three are packed.
local function packed_left(limit, used, reserved)
  local a, b, c, d, e = unpack_from(PACKED, limit)
  local f, g, h, i, j = unpack_from(PACKED, used)
  local k, l, m, n, o = unpack_from(PACKED, reserved)
  local left = amount_of(a - f - k, b - g - l, c - h - m, d - i - n, e - j - o)
  return left[1] < 0 and NO_MONEY or left
end

local function money(decimal)
  if decimal == '0' then return NO_MONEY end
  local sign, whole, places = string.match(decimal, '^(-?)(%d+)%.?(%d*)')
  places = places .. '000000000000000000000000'
  local a, b, c, d = string.match(places, '(......)(......)(......)(......)')
  local amount = setmetatable({tonumber(whole), tonumber(a), tonumber(b), tonumber(c), tonumber(d)}, Money)
  return sign == '' and amount or NO_MONEY - amount
end

local function money_text(amount)
  if amount[1] < 0 then return '-' .. money_text(NO_MONEY - amount) end
  if amount == NO_MONEY or not (NO_MONEY < amount) then return '0' end
  return string.format('%.0f.%06d%06d%06d%06d', unpack(amount))
end

-- How many whole times a price above zero goes into an amount that is not negative, up to MAX_FACTOR.
local function times_affordable(amount, price)
  local function roughly(a) return a[1] + (a[2] + (a[3] + (a[4] + a[5] / GROUP) / GROUP) / GROUP) / GROUP end
  local times = math.floor(roughly(amount) / roughly(price))
  if times >= MAX_FACTOR then return MAX_FACTOR end
  if amount < price * times then return times - 1 end
  return amount < price * (times + 1) and times or times + 1
end

-- A record's label `prices`, as `parse_terms` in fairlane/prices.py reads it.
local function parse_terms(label)
  local terms = {input = NO_MONEY, cached = NO_MONEY, output = NO_MONEY, fee = NO_MONEY, prepaid = false}
  if label == '' then return terms end
  terms.fee, terms.prepaid = money(string.match(label, ';fee=([^;]+)') or '0'), string.find(label, ';prepaid') ~= nil
  local discount = money(string.match(label, ';discount=([^;]+)') or '0')
  local millionths = GROUP - (discount[1] * 10000 + discount[2] / 100)
  local prices = {string.match(label, '^([^/]+)/([^/]+)/([^;]+)')}
  for index, price in ipairs(prices) do
    price = money(price)  -- it has 12 decimal places, so two groups to the right it is for a millionth of a token
    terms[({'input', 'cached', 'output'})[index]] = setmetatable({0, 0, price[1], price[2], price[3]}, Money) * millionths
  end
  return terms
end

local function cost_of(terms, prompt, cached, completion)
  return terms.input * (prompt - cached) + terms.cached * cached + terms.output * completion + terms.fee
end
