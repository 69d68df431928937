---@meta
-- What Slurm's job_submit/lua plugin gives a script, as far as the job-submit module uses it.

---@class Slurm
---@field SUCCESS number
---@field ERROR number
---@field ESLURM_ACCESS_DENIED? number
---@field log_info fun(format: string, ...: any)
---@field log_user fun(format: string, ...: any)

---@type Slurm
slurm = slurm
