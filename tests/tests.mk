# The lints, the tests and the demo; CONTRIBUTING.md introduces them. Those that need the throwaway cluster
# run it as root, through sudo if need be.

export GPU_MODE_TEST_CACHE ?= /var/cache/gpu-mode-test
# The one release for the demo, the benchmarks and the soak.
SLURM ?= 24.11

# These are also named one by one, because not every sudo has --preserve-env.
for_root := HOME CI CLUSTER_LOGS CARGO_TARGET_DIR GPU_MODE_TEST_CACHE GPU_MODE_TEST_ARCH
sudo := $(if $(filter 0,$(shell id -u)),,sudo --preserve-env env "PATH=$$PATH:/usr/sbin:/sbin" \
	$(foreach name,$(for_root),$${$(name):+"$(name)=$$$(name)"}))
as_root = --config 'target."cfg(all())".runner = ["sh", "-c", "exec $(subst ",\",$(sudo)) \"$$@\"", "-"]'
stage := $(CARGO_TARGET_DIR)/stage
multiarch = $(shell uname -m)-linux-gnu
headers_of = $(GPU_MODE_TEST_CACHE)/$(1)/usr/include
submake = $(MAKE) --no-print-directory

.PHONY: check lint test-unit test test-all test-core test-extra test-e2e test-aarch64 guest-program simulator
.PHONY: demo demo-shell bench soak fuzz test-faults generated hardware-folder test-hardware

# --- Without root or a cluster

# A host with no Slurm of its own has these headers once `make test` has run there.
check_headers = $(dir $(firstword $(wildcard $(SLURM_INCLUDE_DIR)/slurm $(call headers_of,24.11)/slurm) $(SLURM_INCLUDE_DIR)/))

check:
	@$(submake) need-headers lint test-unit SLURM_INCLUDE_DIR=$(check_headers:/=)

lint:
	$(need_rust)
	$(CARGO) fmt --all --check
	$(CARGO) fmt --manifest-path tests/fuzz/Cargo.toml --check
	SLURM_INCLUDE_DIR=$(SLURM_INCLUDE_DIR) $(CARGO) clippy --workspace --all-targets --locked -- -D warnings
	$(CARGO) clippy --manifest-path tests/fuzz/Cargo.toml --no-default-features --locked -- -D warnings
	tests/lint-scripts.sh $(GPU_MODE_TEST_CACHE)/lua-checker/files/bin

test-unit:
	SLURM_INCLUDE_DIR=$(SLURM_INCLUDE_DIR) $(CARGO) test --workspace --exclude e2e --locked
	$(CARGO) test -p e2e --lib --locked

# Puts faults back into a copy of the source, one at a time, and fails unless the property test finds each.
test-faults:
	prologd/tests/promises/put-faults-back.sh

# Runs each parser under libFuzzer, for ARGS seconds. It needs a C++ compiler.
fuzz:
	tests/fuzz/run.sh $(ARGS)

# Rewrites the man pages and the bash completion from the programs' own help.
generated:
	REWRITE=1 $(CARGO) test -p prologd --test generated

# --- On a real GPU, with no Slurm, Rust, root or network there. docs/nvml.md has the rest.

hardware_folder ?= $(DIST)/gpu-mode-test-hardware

hardware-folder:
	@$(MAKE) -s hardware-programs GLIBC=$(OLDEST_GLIBC)

.PHONY: hardware-programs
hardware-programs: $(out)/prologd
	$(cargo_build) -p test-hardware
	install -D -t $(hardware_folder) $(cargo_out)/test-hardware $(out)/gpu-mode $(out)/prologd
	install -m 644 -t $(hardware_folder) tests/hardware/README.txt

# It takes ARGS=--set-modes.
test-hardware: hardware-folder
	@echo 'Built $(hardware_folder), which can be copied to any machine with a GPU.'
	@$(if $(filter --set-modes,$(ARGS)),$(sudo)) $(hardware_folder)/test-hardware $(ARGS)

# --- What a cluster is made of

fetch-for-%:
	@umask 022; $(sudo) $(submake) -j -f tests/fetch.mk CACHE=$(GPU_MODE_TEST_CACHE) SLURM=$(SLURM) for-$*

# What the cluster runs is what `make install` installs, linked as the packages are.
stage-%:
	rm -rf $(stage)/$*
	@$(MAKE) -s install GLIBC=$(OLDEST_GLIBC) PREFIX=/usr DESTDIR=$(stage)/$* \
		SLURM_INCLUDE_DIR=$(call headers_of,$*) SLURM_PLUGIN_DIR=/usr/lib/$(multiarch)/slurm-wlm

simulator: override GLIBC = $(OLDEST_GLIBC)
simulator: | $(zig)/bin/cargo-zigbuild
	@$(cargo_build) -p nvml-sim -p module-sim
	@rm -rf $(stage)/tools
	@install -D $(cargo_out)/libnvml_sim.so $(stage)/own-nvml/usr/lib/libnvidia-ml.so.1
	@install -D $(cargo_out)/libnvml_sim.so $(stage)/tools/usr/lib/libcuda.so.1
	@install -D -t $(stage)/tools/usr/lib $(cargo_out)/libmodule_sim.so
	@install -D -t $(stage)/tools/usr/local/bin $(cargo_out)/open-gpus $(cargo_out)/nvml-calls tests/cluster/bin/*

# --- On a cluster. ONLY=text runs the tests with that in their name.

scenarios = $(CARGO) test $(as_root) -p e2e --test scenarios --locked --
for_core := fetch-for-core stage-24.11 simulator
for_extra := fetch-for-extra stage-22.05 stage-24.11 stage-26.05 simulator hardware-for-tests

.PHONY: hardware-for-tests
hardware-for-tests:
	@$(submake) hardware-folder hardware_folder=$(stage)/hardware

test: fetch-for-core
	@$(submake) check SLURM_INCLUDE_DIR=$(call headers_of,24.11)
	@$(submake) test-core

test-all: test test-extra

test-core: $(for_core)
	$(scenarios) --skip '[extra]' $(ONLY)

test-extra: $(for_extra)
	$(scenarios) --skip '[core]' $(ONLY)

test-e2e: $(for_core) $(for_extra)
	$(scenarios) $(ONLY)

# The cgroup v2 tests on an emulated aarch64 machine. All that is for that machine is in folders named aarch64.
# It needs `rustup target add aarch64-unknown-linux-gnu`, or else micromamba on PATH.
test-aarch64: fetch-for-aarch64
	tests/cluster/with-aarch64-rust.sh $(CARGO_TARGET_DIR)/aarch64-rust $(MAKE) stage-24.11 simulator guest-program \
		GLIBC=$(OLDEST_GLIBC) triple=aarch64-unknown-linux-gnu multiarch=aarch64-linux-gnu zig=$(zig) \
		CARGO_TARGET_DIR=$(CARGO_TARGET_DIR)/aarch64 GPU_MODE_TEST_CACHE=$(GPU_MODE_TEST_CACHE)/aarch64
	GPU_MODE_TEST_ARCH=aarch64 $(scenarios) cgroup_v2:: --skip ::22.05 --skip ::26.05

# The test program for another machine. Only cargo's messages say which file that is.
guest-program: | $(tools)
	$(zigbuild) --locked -p e2e --test scenarios --message-format=json-render-diagnostics >$(CARGO_TARGET_DIR)/built.json
	cp "$$(sed -n 's/.*"executable":"\([^"]*scenarios-[^"]*\)".*/\1/p' $(CARGO_TARGET_DIR)/built.json)" \
		$(CARGO_TARGET_DIR)/scenarios

# Both need a host with cgroup v1. The soak runs many jobs under random harm, and takes ARGS="JOBS SEED". The benchmarks
# take the parts to measure: ARGS="free slow jobs steps controller slurm mps audit".
bench soak: fetch-for-bench stage-$(SLURM) simulator
	@$(CARGO) run $(as_root) --quiet -p e2e --locked --example $@ -- $(SLURM) $(ARGS)

# --- The demo. To start soon, it has folders of its own, with a root that has only Slurm and a build that is not optimised.

for_demo = GPU_MODE_TEST_CACHE=$(GPU_MODE_TEST_CACHE)/demo CARGO_TARGET_DIR=$(CARGO_TARGET_DIR)/demo \
	CARGO_PROFILE_RELEASE_OPT_LEVEL=0 CARGO_PROFILE_RELEASE_LTO=off CARGO_PROFILE_RELEASE_CODEGEN_UNITS=16
demo_log := $(CARGO_TARGET_DIR)/demo.log
# $(call demo_stage,PROGRESS,TARGET)
demo_stage = echo '$(1)'; $(submake) $(for_demo) zig=$(zig) $(2) >>$(demo_log) 2>&1 || \
	{ tail -n 20 $(demo_log); echo 'That failed. The whole log is $(demo_log).'; exit 1; } >&2

demo demo-shell:
	$(need_rust)
	@mkdir -p $(CARGO_TARGET_DIR) && : >$(demo_log)
	@$(call demo_stage,[1/3] Fetching Slurm $(SLURM) and the NVIDIA library from Debian,fetch-for-demo)
	@$(call demo_stage,[2/3] Building gpu-mode,stage-$(SLURM))
	@$(call demo_stage,[3/3] Building the simulated GPUs,demo-program)
	@$(sudo) env $(for_demo) $(CARGO_TARGET_DIR)/demo/release/demo $(SLURM) $(if $(filter %-shell,$@),shell)

.PHONY: demo-program
demo-program: simulator
	$(CARGO) build --release --locked -p e2e --bin demo
