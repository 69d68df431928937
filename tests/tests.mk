# The targets that need the throwaway cluster. They run it as root, through sudo if need be.

export GPU_MODE_TEST_CACHE ?= /var/cache/gpu-mode-test
RELEASES ?= 22.05 24.11 26.05
# The one release for the demo, the benchmarks and the soak.
SLURM ?= 24.11

sudo := $(if $(filter 0,$(shell id -u)),,sudo --preserve-env env "PATH=$$PATH:/usr/sbin:/sbin" "HOME=$$HOME")
stage := $(CARGO_TARGET_DIR)/stage
multiarch = $(shell uname -m)-linux-gnu
headers = SLURM_INCLUDE_DIR=$(GPU_MODE_TEST_CACHE)/$(1)/usr/include
# For cargo commands over the whole workspace, which includes the plugin.
any_headers = $(call headers,$(firstword $(RELEASES)))
as_root = --config 'target."cfg(all())".runner = ["sh", "-c", "exec $(subst ",\",$(sudo)) \"$$@\"", "-"]'
scripts = .ci/run \
	$(wildcard packaging/*.sh packaging/*/*.sh packaging/hooks/* tests/cluster/*.sh tests/cluster/bin/* tests/*/run.sh) \
	prologd/tests/promises/put-faults-back.sh
lua_checker := $(GPU_MODE_TEST_CACHE)/lua-checker
# $(call from_conda_forge,FOLDER,PACKAGE) puts a package in FOLDER/files. Without micromamba it does nothing.
from_conda_forge = $(if $(shell command -v micromamba),test -e $(1)/complete || { $(sudo) rm -rf $(1) && \
	$(sudo) micromamba create --quiet --yes --root-prefix $(1)/downloads --prefix $(1)/files \
		--override-channels --channel conda-forge $(2) && $(sudo) touch $(1)/complete; })

.PHONY: roots machines stage fill-stage simulator lint test test-unit test-e2e test-aarch64 guest-program
.PHONY: demo demo-shell bench soak fuzz test-faults generated lua-checker workflows

roots:
	$(sudo) tests/cluster/setup.sh $(GPU_MODE_TEST_CACHE) $(RELEASES)
	$(sudo) tests/cluster/setup-nvidia.sh $(GPU_MODE_TEST_CACHE)

machines: roots
	$(sudo) tests/cluster/setup-machine.sh $(GPU_MODE_TEST_CACHE) $(shell uname -m) $(RELEASES)

# What the cluster runs is what `make install` installs, linked as the packages are.
stage: roots fill-stage

fill-stage:
	rm -rf $(stage)
	$(foreach release,$(RELEASES),$(MAKE) -s install GLIBC=$(OLDEST_GLIBC) PREFIX=/usr DESTDIR=$(stage)/$(release) \
		$(call headers,$(release)) SLURM_PLUGIN_DIR=/usr/lib/$(multiarch)/slurm-wlm &&) true
	$(MAKE) -s simulator GLIBC=$(OLDEST_GLIBC)

simulator: | $(tools)
	$(cargo_build) -p nvml-sim -p module-sim
	install -D $(cargo_out)/libnvml_sim.so $(stage)/own-nvml/usr/lib/libnvidia-ml.so.1
	install -D $(cargo_out)/libnvml_sim.so $(stage)/tools/usr/lib/libcuda.so.1
	install -D -t $(stage)/tools/usr/lib $(cargo_out)/libmodule_sim.so
	install -D -t $(stage)/tools/usr/local/bin $(cargo_out)/open-gpus $(cargo_out)/nvml-calls tests/cluster/bin/*

# Without micromamba, the types of the Lua module are not checked.
lua-checker: roots
	$(call from_conda_forge,$(lua_checker),lua-language-server=3.17.1)

workflows: roots
	$(if $(filter 24.11,$(RELEASES)),$(sudo) tests/cluster/setup-workflows.sh $(GPU_MODE_TEST_CACHE))

lint: roots lua-checker
	$(CARGO) fmt --all --check
	$(CARGO) fmt --manifest-path tests/fuzz/Cargo.toml --check
	$(any_headers) $(CARGO) clippy --workspace --all-targets --locked -- -D warnings
	$(CARGO) clippy --manifest-path tests/fuzz/Cargo.toml --locked -- -D warnings
	shellcheck --external-sources $(scripts)
	tests/lua/run.sh $(lua_checker)/files/bin/lua-language-server

# The end-to-end tests come last, because they end with the list of what was skipped.
test: lint test-unit
	@$(MAKE) --no-print-directory test-e2e

test-unit: roots
	$(any_headers) $(CARGO) test --workspace --exclude e2e --locked

# ONLY=text runs the tests with that in their name.
test-e2e: stage machines workflows
	$(CARGO) test $(as_root) -p e2e --locked -- $(ONLY)

# The cgroup v2 tests on an emulated aarch64 machine. All that is for that machine is in folders named aarch64.
test-aarch64: roots
	$(sudo) tests/cluster/setup-aarch64.sh $(GPU_MODE_TEST_CACHE)/aarch64
	$(sudo) tests/cluster/setup-machine.sh $(GPU_MODE_TEST_CACHE)/aarch64 aarch64 24.11
	tests/cluster/with-aarch64-rust.sh $(CARGO_TARGET_DIR)/aarch64-rust $(MAKE) fill-stage guest-program RELEASES=24.11 \
		GLIBC=$(OLDEST_GLIBC) triple=aarch64-unknown-linux-gnu multiarch=aarch64-linux-gnu zig=$(zig) \
		CARGO_TARGET_DIR=$(CARGO_TARGET_DIR)/aarch64 GPU_MODE_TEST_CACHE=$(GPU_MODE_TEST_CACHE)/aarch64
	GPU_MODE_TEST_ARCH=aarch64 $(CARGO) test $(as_root) -p e2e --locked --test scenarios -- \
		cgroup_v2:: --skip ::22.05 --skip ::26.05

# The test program for another machine. Only cargo's messages say which file that is.
guest-program: | $(tools)
	$(zigbuild) --locked -p e2e --test scenarios --message-format=json-render-diagnostics >$(CARGO_TARGET_DIR)/built.json
	cp "$$(sed -n 's/.*"executable":"\([^"]*scenarios-[^"]*\)".*/\1/p' $(CARGO_TARGET_DIR)/built.json)" \
		$(CARGO_TARGET_DIR)/scenarios

demo demo-shell bench soak:
	@$(MAKE) -s stage RELEASES=$(SLURM)
	@$(CARGO) run $(as_root) --quiet -p e2e --locked --bin $(subst -shell,,$@) -- $(SLURM) $(if $(filter %-shell,$@),shell) $(ARGS)

test-faults:
	prologd/tests/promises/put-faults-back.sh

fuzz:
	tests/fuzz/run.sh $(ARGS)

# Rewrites the man pages and the bash completion from the programs' own help.
generated:
	REWRITE=1 $(CARGO) test -p prologd --test generated

-include tests/packages.mk
