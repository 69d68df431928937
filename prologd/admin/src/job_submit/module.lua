-- gpu-mode's checks at submission. Do not edit this: print it again with `gpu-mode job-submit`.
--
-- Load it with `dofile` in job_submit.lua, and call its `submit(job, partitions, uid)` last in
-- `slurm_job_submit`. It refuses a mode only where every node would. The node stays the authority.

---@class Count
---@field min number
---@field max number

---@class Rule
---@field names table<string, string[]> For each fact, the job must have one of these.
---@field gpus Count
---@field job_gpus Count
---@field allow string[]
---@field message? string

---@class Site
---@field feature? string
---@field spellings table<string, string>
---@field rules Rule[] The last has no conditions, and stands for no rule at all.

---@class Names
---@field known string[]
---@field are_all boolean

---@class Facts
---@field names table<string, Names>
---@field gpus Count
---@field job_gpus Count

---@alias Job table<string, any> Slurm's description of a job that is being submitted.
---@alias Partition table<string, any>
---@alias Holds "yes"|"no"|"not known"

---@type Site
local site = { spellings = {}, rules = {} }

-- What Slurm has in a number of 16 or 32 bits that was not set.
local NO_VAL16, NO_VAL = 65534, 4294967294
local SHARED_OK = 1
local JOB_NTASKS_SET = 2 ^ 14

-- The rules --------------------------------------------------------------------------------------

---@param list string[]
---@param wanted string
---@return boolean
local function contains(list, wanted)
    for _, item in ipairs(list) do
        if item == wanted then
            return true
        end
    end
    return false
end

---@param names Names
---@param wanted string[]
---@return Holds
local function has_any(names, wanted)
    for _, name in ipairs(names.known) do
        if contains(wanted, name) then
            return "yes"
        end
    end
    return names.are_all and "no" or "not known"
end

---@param count Count
---@param wanted Count
---@return Holds
local function is_within(count, wanted)
    if wanted.min <= count.min and count.max <= wanted.max then
        return "yes"
    elseif count.max < wanted.min or wanted.max < count.min then
        return "no"
    end
    return "not known"
end

---@param rule Rule
---@param facts Facts
---@return Holds
local function applies(rule, facts)
    local answers = { is_within(facts.gpus, rule.gpus), is_within(facts.job_gpus, rule.job_gpus) }
    for fact, wanted in pairs(rule.names) do
        table.insert(answers, has_any(facts.names[fact], wanted))
    end
    if contains(answers, "no") then
        return "no"
    end
    return contains(answers, "not known") and "not known" or "yes"
end

-- Adds the numbers of the rules that may be the first to apply.
---@param facts Facts
---@param numbers table<integer, boolean>
local function add_candidates(facts, numbers)
    for number, rule in ipairs(site.rules) do
        local answer = applies(rule, facts)
        if answer ~= "no" then
            numbers[number] = true
        end
        if answer == "yes" then
            return
        end
    end
end

-- What is known of a job -------------------------------------------------------------------------

---@param value string?
---@return boolean
local function is_given(value)
    return value ~= nil and value ~= ""
end

---@param value number?
---@param unset number
---@return number?
local function number_if_set(value, unset)
    if value == nil or value >= unset then
        return nil
    end
    return value
end

---@param list string
---@return string[]
local function split(list)
    local items = {}
    for item in list:gmatch("[^,]+") do
        table.insert(items, item)
    end
    return items
end

-- The names of which the job will have one. `false` stands for a name that is not known.
---@param list string?
---@return (string|false)[]
local function choices(list)
    local names = split(list or "")
    return #names > 0 and names or { false }
end

---@param name string|false|nil
---@return Names
local function exactly(name)
    return { known = { name or nil }, are_all = not not name }
end

---@param job Job
---@param partitions table<string, Partition>
---@return string?
local function partitions_of(job, partitions)
    -- A reservation can bring a partition of its own.
    if is_given(job.partition) or is_given(job.reservation) then
        return job.partition
    end
    for name, partition in pairs(partitions) do
        if partition.flag_default == 1 then
            return name
        end
    end
    return nil
end

---@param job Job
---@return string?
local function qos_of(job)
    -- The default can differ by partition, and Slurm looks it up by the job's own text.
    local has_one_partition = is_given(job.partition) and not job.partition:find(",")
    local qos = is_given(job.qos) and job.qos or has_one_partition and job.default_qos
    return qos and qos:lower() or nil
end

-- The GPUs in a list such as `gres/gpu:a100:2,gres/nic:1`. Before 23.02 it is `gres:gpu:2`. Slurm
-- adds up some items, and lets others replace each other.
---@param list string?
---@return Count
local function gpus_in(list)
    local count = { min = 0, max = 0 }
    for _, item in ipairs(split(list or "")) do
        local rest = (item:gsub("^gres[:/]", "") .. ":"):match("^gpu([:=].*)$")
        if rest then
            local number = tonumber(rest:match("[:=](%d+):$")) or 1
            count.min = count.max == 0 and number or math.min(count.min, number)
            count.max = count.max + number
        end
    end
    return count
end

-- The job's `--ntasks`. Without that option, `num_tasks` is only Slurm's guess.
---@param job Job
---@return number?
local function tasks_of(job)
    local is_set = math.floor((job.bitflags or 0) / JOB_NTASKS_SET) % 2 == 1
    return is_set and number_if_set(job.num_tasks, NO_VAL) or nil
end

---@param job Job
---@param partition Partition
---@return Count
local function nodes_of(job, partition)
    local min = math.max(number_if_set(job.min_nodes, NO_VAL) or 1, 1)
    local max = number_if_set(job.max_nodes, NO_VAL)
    if max and max >= min then
        return { min = min, max = max }
    end
    if min > 1 or is_given(job.req_nodes) or is_given(job.features) or (partition.min_nodes or 0) > 1 then
        return { min = min, max = math.huge }
    end
    local is_one_task = (number_if_set(job.num_tasks, NO_VAL) or 1) == 1
        and (number_if_set(job.min_cpus, NO_VAL) or 1) <= (number_if_set(job.cpus_per_task, NO_VAL16) or 1)
        and not is_given(job.tres_per_job)
    return { min = 1, max = tasks_of(job) or is_one_task and 1 or math.huge }
end

-- Whether the job may get GPUs by other means than a count for each node, each task or all of it.
---@param job Job
---@param partition Partition
---@return boolean
local function may_get_more(job, partition)
    local shared = number_if_set(job.shared, NO_VAL16) or SHARED_OK
    local has_whole_nodes = shared ~= SHARED_OK or (partition.max_share or 0) == 0
    return has_whole_nodes
        or gpus_in(job.tres_per_socket).max > 0
        or number_if_set(job.ntasks_per_tres, NO_VAL16) ~= nil
end

-- The GPUs that a job has in all, if it has `each` for each of `number` nodes or tasks.
---@param each Count
---@param number Count
---@return Count
local function times(each, number)
    return { min = each.min * number.min, max = each.max > 0 and each.max * number.max or 0 }
end

-- The GPUs on each node that has any, and those of the whole job.
---@param job Job
---@param partition Partition
---@return Count, Count
local function gpus_of(job, partition)
    local per_node, per_task = gpus_in(job.tres_per_node), gpus_in(job.tres_per_task)
    local nodes, tasks = nodes_of(job, partition), tasks_of(job)
    local by_nodes, by_job = times(per_node, nodes), gpus_in(job.tres_per_job)
    local by_tasks = times(per_task, { min = tasks or 1, max = tasks or math.huge })
    local in_job = {
        min = math.max(by_job.min, by_nodes.min, by_tasks.min, 1),
        max = math.max(by_job.max, by_nodes.max, by_tasks.max),
    }
    local on_node = {
        min = nodes.max == 1 and in_job.min or math.max(per_node.min, per_task.min, 1),
        max = by_job.max + per_task.max == 0 and per_node.max or in_job.max,
    }
    if may_get_more(job, partition) then
        on_node.max, in_job.max = math.huge, math.huge
    end
    if number_if_set(job.het_job_offset, NO_VAL) then
        in_job.max = math.huge
    end
    return on_node, in_job
end

-- A job with no GPU is not refused on a node either.
---@param job Job
---@return boolean
local function asks_for_gpus(job)
    return gpus_in(job.tres_per_node).min + gpus_in(job.tres_per_job).min
        + gpus_in(job.tres_per_task).min + gpus_in(job.tres_per_socket).min > 0
end

-- The controller does not tell Lua the accounts above the job's, or the user's other groups.
---@param job Job
---@return table<string, Names>
local function names_of(job)
    local account = (is_given(job.account) and job.account or job.default_account or ""):lower()
    local user = { string.format("%.0f", job.user_id), job.user_name }
    return {
        account = exactly(account),
        account_tree = { known = { account }, are_all = account == "" },
        user = { known = user, are_all = job.user_name ~= nil },
        group = { known = { string.format("%.0f", job.group_id) }, are_all = false },
    }
end

-- The numbers of all rules that may apply, wherever the job runs.
---@param job Job
---@param partitions table<string, Partition>
---@return table<integer, boolean>
local function candidates_for(job, partitions)
    local names, numbers = names_of(job), {}
    for _, partition in ipairs(choices(partitions_of(job, partitions))) do
        local gpus, job_gpus = gpus_of(job, partitions[partition] or {})
        for _, qos in ipairs(choices(qos_of(job))) do
            names.partition, names.qos = exactly(partition), exactly(qos)
            add_candidates({ names = names, gpus = gpus, job_gpus = job_gpus }, numbers)
        end
    end
    return numbers
end

-- Why no node would give the job this mode. `nil` if one might.
---@param job Job
---@param partitions table<string, Partition>
---@param mode string
---@return string?
local function refusal_by_rules(job, partitions, mode)
    local candidates, allowed, rules, messages = candidates_for(job, partitions), {}, {}, {}
    for number, rule in ipairs(site.rules) do
        for _, name in ipairs(candidates[number] and rule.allow or {}) do
            if not contains(allowed, name) then
                table.insert(allowed, name)
            end
        end
        if candidates[number] and number < #site.rules then
            table.insert(rules, number)
        end
        if candidates[number] and rule.message and not contains(messages, rule.message) then
            table.insert(messages, rule.message)
        end
    end
    if contains(allowed, mode) then
        return nil
    end
    return string.format(
        "the site does not allow %s for this job%s%s; allowed here: %s",
        mode,
        #rules > 0 and " (rule " .. table.concat(rules, " or ") .. ")" or "",
        #messages > 0 and ": " .. table.concat(messages, "; ") or "",
        #allowed > 0 and table.concat(allowed, ", ") or "none; drop --gpu-mode"
    )
end

-- The mode that a job names ----------------------------------------------------------------------

---@param text string
---@return string?
local function mode_named(text)
    local spelling = text:sub(1, 64):match("^%s*(.-)%s*$"):lower():gsub("%-", "_")
    return site.spellings[spelling]
end

-- An entry of what Slurm passes on to the job's prolog.
---@param job Job
---@param name string
---@return string?
local function prolog_variable(job, name)
    for _, entry in pairs(job.spank_job_env or {}) do
        local value = entry:match("^" .. name .. "=(.+)$") or entry:match("^SPANK_" .. name .. "=(.+)$")
        if value then
            return value
        end
    end
    return nil
end

-- The words of a directive, by sbatch's rules for quotes, backslashes and comments.
---@param text string
---@return string[]
local function words_of(text)
    local words, letters, quote, is_escaped = {}, {}, nil, false
    for letter in text:gmatch(".") do
        if is_escaped then
            is_escaped = false
            table.insert(letters, letter)
        elseif letter == "\\" then
            is_escaped = true
        elseif letter == quote then
            quote = nil
        elseif quote then
            table.insert(letters, letter)
        elseif letter == '"' or letter == "'" then
            quote = letter
        elseif letter == "#" then
            break
        elseif not letter:find("%s") then
            table.insert(letters, letter)
        elseif #letters > 0 then
            table.insert(words, table.concat(letters))
            letters = {}
        end
    end
    table.insert(words, table.concat(letters))
    return words
end

-- The value that a directive gives the option, which may be shortened as far as `--gpu-m`.
---@param directive string
---@return string?
local function option_in(directive)
    local words, found = words_of(directive), nil
    for at, word in ipairs(words) do
        local name, value = word:match("^([^=]*)=?(.*)$")
        local is_ours = name == "--gpu_cmode" or (#name >= 7 and ("--gpu-mode"):sub(1, #name) == name)
        if is_ours then
            found = value ~= "" and value or words[at + 1] or ""
        end
    end
    return found
end

-- The value that sbatch would find for the job's first component. It reads no further than the
-- script's first command.
---@param script string
---@return string?
local function option_in_script(script)
    local found = nil
    for line in script:gmatch("[^\n]+") do
        local directive = line:match("^#SBATCH(.*)$") or line:match("^#SLURM(.*)$") or ""
        local first_word = directive:match("^%s*(%S*)"):lower()
        if line:find("^%s*[^%s#]") or first_word == "hetjob" or first_word == "packjob" then
            break
        end
        if directive:find("--gpu", 1, true) then
            found = option_in(directive) or found
        end
    end
    return found
end

-- Only sbatch hands the directive to the plugin. `nil` if the job has none that went unread.
---@param job Job
---@return string?
local function refusal_of_unread_option(job)
    local is_first_component = (number_if_set(job.het_job_offset, NO_VAL) or 0) == 0
    if not is_first_component or prolog_variable(job, "GPU_MODE_DISABLED") then
        return nil
    end
    local value = option_in_script(job.script or "")
    return value and string.format(
        "only sbatch reads #SBATCH --gpu-mode; submit with sbatch, or add "
            .. '"spank_environment": ["GPU_MODE=%s"] to the job',
        mode_named(value) or "MODE"
    )
end

-- What is done to a job --------------------------------------------------------------------------

---@param job Job
---@param mode string
local function show_mode(job, mode)
    local comment, mark = job.admin_comment, "gpu-mode=" .. mode
    if not is_given(comment) then
        job.admin_comment = mark
    elseif not comment:find(mark, 1, true) then
        job.admin_comment = comment .. " " .. mark
    end
end

---@param constraint string?
---@param feature string
---@return string
local function with_feature(constraint, feature)
    local wanted = constraint or ""
    -- Slurm reads a constraint from left to right, and takes no parentheses inside others.
    if wanted:find("|") and not wanted:find("[%[%(]") then
        wanted = "(" .. wanted .. ")"
    end
    return wanted == "" and feature or wanted .. "&" .. feature
end

-- A preference that Slurm can meet takes the place of the constraint.
---@param job Job
---@param feature string
local function require_feature(job, feature)
    job.features = with_feature(job.features, feature)
    if is_given(job.prefer) then
        job.prefer = with_feature(job.prefer, feature)
    end
end

-- Returns why the job is refused, or `nil`.
---@param job Job
---@param partitions table<string, Partition>
---@return string?
local function check(job, partitions)
    local value = prolog_variable(job, "GPU_MODE")
    if not value then
        return refusal_of_unread_option(job)
    end
    local mode = mode_named(value)
    if not mode then
        return "GPU_MODE in the job's spank_environment is not a GPU mode, such as p2p or exclusive"
    end
    local refusal = asks_for_gpus(job) and refusal_by_rules(job, partitions, mode)
    if refusal then
        return refusal
    end
    show_mode(job, mode)
    if site.feature then
        require_feature(job, site.feature)
    end
    return nil
end

-- Returns `slurm.SUCCESS`, or an error after it has told the user why. The rules go by the job's
-- own user, so the third argument, who has submitted it, is not used.
---@param job Job
---@param partitions table<string, Partition>?
---@param _ number?
---@return number
local function submit(job, partitions, _)
    local has_worked, result = pcall(check, job, partitions or {})
    if not has_worked then
        -- A fault in here must not stop the cluster's submissions.
        slurm.log_info("%s", "gpu-mode: the job was not checked: " .. tostring(result))
    elseif result then
        slurm.log_user("%s", "gpu-mode: " .. result)
        return slurm.ESLURM_ACCESS_DENIED or slurm.ERROR
    end
    return slurm.SUCCESS
end

return { submit = submit }
