-- Exact amounts of money, as fairlane/money.py has them, for a Lua that has only doubles.
--
-- An amount is five whole numbers: its floor, which may be negative, and four groups of six decimal places. That is
-- exact up to 9e15, and for factors up to 2^31. Amounts take +, -, < and <=, and * with a whole number on the right.

local GROUP, MAX_FACTOR = 1e6, 2 ^ 31
local Money = {}

local function carried(amount)
  for index = 5, 2, -1 do
    local carry = math.floor(amount[index] / GROUP)
    amount[index], amount[index - 1] = amount[index] - carry * GROUP, amount[index - 1] + carry
  end
  return setmetatable(amount, Money)
end

local NO_MONEY = carried({0, 0, 0, 0, 0})

function Money.__add(a, b)
  if b == NO_MONEY then return a end
  return carried({a[1] + b[1], a[2] + b[2], a[3] + b[3], a[4] + b[4], a[5] + b[5]})
end

function Money.__sub(a, b)
  if b == NO_MONEY then return a end
  return carried({a[1] - b[1], a[2] - b[2], a[3] - b[3], a[4] - b[4], a[5] - b[5]})
end

function Money.__mul(a, n)
  if a == NO_MONEY or n == 0 then return NO_MONEY end
  return carried({a[1] * n, a[2] * n, a[3] * n, a[4] * n, a[5] * n})
end

function Money.__lt(a, b)
  for index = 1, 5 do
    if a[index] ~= b[index] then return a[index] < b[index] end
  end
  return false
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
  local terms = {input = NO_MONEY, cached = NO_MONEY, output = NO_MONEY}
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
