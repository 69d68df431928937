# The targets that need the throwaway cluster. They run it as root, through sudo if need be.

export GPU_MODE_TEST_CACHE ?= /var/cache/gpu-mode-test
RELEASES ?= 22.05 24.11 26.05
# The one release for the demo, the benchmarks and the soak.
SLURM ?= 24.11

sudo := $(if $(filter 0,$(shell id -u)),,sudo --preserve-env env "PATH=$$PATH" "HOME=$$HOME")
stage := $(CARGO_TARGET_DIR)/stage
multiarch = $(shell uname -m)-linux-gnu
headers = SLURM_INCLUDE_DIR=$(GPU_MODE_TEST_CACHE)/$(1)/usr/include
# For cargo commands over the whole workspace, which includes the plugin.
any_headers = $(call headers,$(firstword $(RELEASES)))
as_root = --config 'target."cfg(all())".runner = ["sh", "-c", "exec $(subst ",\",$(sudo)) \"$$@\"", "-"]'
scripts = .ci/run spank-plugin/src/end_job.sh $(wildcard packaging/*/*.sh packaging/hooks/* tests/cluster/*.sh tests/cluster/bin/* tests/*/run.sh)

.PHONY: roots stage simulator lint test test-unit test-e2e demo demo-shell bench soak fuzz generated

roots:
	$(sudo) tests/cluster/setup.sh $(GPU_MODE_TEST_CACHE) $(RELEASES)

# What the cluster runs is what `make install` installs, linked as the packages are.
stage: roots
	rm -rf $(stage)
	$(foreach release,$(RELEASES),$(MAKE) -s install GLIBC=$(OLDEST_GLIBC) PREFIX=/usr DESTDIR=$(stage)/$(release) \
		$(call headers,$(release)) SLURM_PLUGIN_DIR=/usr/lib/$(multiarch)/slurm-wlm &&) true
	$(MAKE) -s simulator GLIBC=$(OLDEST_GLIBC)

simulator: | $(tools)
	$(cargo_build) -p nvml-sim
	install -D $(cargo_out)/libnvml_sim.so $(stage)/tools/usr/lib/libnvidia-ml.so.1
	install -D -t $(stage)/tools/usr/local/bin $(cargo_out)/open-gpus tests/cluster/bin/*

lint: roots
	$(CARGO) fmt --all --check
	$(CARGO) fmt --manifest-path tests/fuzz/Cargo.toml --check
	$(any_headers) $(CARGO) clippy --workspace --all-targets --locked -- -D warnings
	$(CARGO) clippy --manifest-path tests/fuzz/Cargo.toml --locked -- -D warnings
	shellcheck --external-sources $(scripts)

test: lint test-unit test-e2e

test-unit: roots
	$(any_headers) $(CARGO) test --workspace --exclude e2e --locked

# ONLY=text runs the tests with that in their name.
test-e2e: stage
	$(CARGO) test $(as_root) -p e2e --locked -- $(ONLY)

demo demo-shell bench soak:
	@$(MAKE) -s stage RELEASES=$(SLURM)
	@$(CARGO) run $(as_root) --quiet -p e2e --locked --bin $(subst -shell,,$@) -- $(SLURM) $(if $(filter %-shell,$@),shell) $(ARGS)

fuzz:
	tests/fuzz/run.sh $(ARGS)

# Rewrites the man pages and the bash completion from the programs' own help.
generated:
	REWRITE=1 $(CARGO) test -p prologd --test generated
