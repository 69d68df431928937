# make, make install    build and install; see docs/install.md for the variables below
# make rpm, make deb    packages, in dist/
# make demo, demo-shell, check, test, test-all, test-hardware, bench, soak, fuzz    see CONTRIBUTING.md

PREFIX ?= /usr
DESTDIR ?=
CARGO ?= cargo
CARGO_TARGET_DIR ?= $(CURDIR)/target
export CARGO_TARGET_DIR

# A Slurm that is named here is one that no package owns, which matters to `make rpm` and `make deb`.
SLURM_PREFIX ?=
slurm_program := $(realpath $(shell command -v sbatch || command -v slurmd))
# Headers that are named may be another Slurm's than the one on PATH, whose folder must then not get the plugin.
headers_root := $(if $(SLURM_INCLUDE_DIR),$(abspath $(SLURM_INCLUDE_DIR)/..))
slurm_root := $(or $(SLURM_PREFIX),$(headers_root),$(if $(slurm_program),$(abspath $(dir $(slurm_program))..)),/usr)
SLURM_INCLUDE_DIR ?= $(slurm_root)/include
SLURM_PLUGIN_DIR ?= $(shell packaging/plugin-folder.sh '$(slurm_root)')

# GLIBC=2.28 links with zig for that glibc instead of this machine's. That is the default for packages.
OLDEST_GLIBC := 2.28
package_glibc := $(filter-out $(shell getconf GNU_LIBC_VERSION),$(OLDEST_GLIBC))
GLIBC ?= $(if $(filter rpm deb,$(MAKECMDGOALS)),$(package_glibc))
triple = $(shell uname -m)-unknown-linux-gnu
zig := $(CARGO_TARGET_DIR)/zig
# zigbuild gives bindgen header paths relative to the folder it starts in, so that must be the build script's.
zigbuild = env -C slurm-sys PATH="$(zig)/bin:$$PATH" $(CARGO) zigbuild --target $(triple).$(GLIBC)
cargo_build = $(if $(GLIBC),$(zigbuild),$(CARGO) build) --release --locked
cargo_out = $(CARGO_TARGET_DIR)/$(if $(GLIBC),$(triple)/)release

# Finished files are kept apart by what they were built for, so that `sudo make install` needs no cargo.
out := $(CARGO_TARGET_DIR)/make/glibc$(GLIBC)
slurm_number := $(shell awk '$$2 == "SLURM_VERSION_NUMBER" && /^.define/ { print $$3 }' \
	'$(SLURM_INCLUDE_DIR)/slurm/slurm_version.h' 2>/dev/null)
plugin := $(out)/slurm-$(slurm_number)/gpu_mode.so
sources = Cargo.toml Cargo.lock $(shell find $(1) -name '*.rs' -o -name '*.lua' -o -name Cargo.toml)
tools := $(if $(GLIBC),$(zig)/bin/cargo-zigbuild)

.PHONY: all install install-programs install-plugin rpm deb clean
.NOTPARALLEL:

all: $(plugin) $(out)/prologd

include packaging/needs.mk

$(plugin): $(call sources,slurm-sys spank-plugin prologd/job) | need-headers $(tools)
	$(need_rust)
	SLURM_INCLUDE_DIR='$(abspath $(SLURM_INCLUDE_DIR))' $(cargo_build) -p spank-plugin
	install -D $(cargo_out)/libgpu_mode.so $@

$(out)/prologd: $(call sources,spank-plugin/pam $(filter-out prologd/tests,$(wildcard prologd/*))) | $(tools)
	$(need_rust)
	$(cargo_build) -p prologd -p gpu-mode-hooks -p gpu-mode-pam
	install -D $(cargo_out)/libpam_gpu_mode.so $(out)/pam_gpu_mode.so
	install -D -t $(out) $(cargo_out)/gpu-mode $(cargo_out)/gpu-mode-helper $(cargo_out)/prologd

$(zig)/bin/cargo-zigbuild:
	$(need_rust)
	python3 -m venv $(zig)
	$(zig)/bin/pip install --quiet --disable-pip-version-check cargo-zigbuild==0.24.1 ziglang==0.17.1

# $(call place,MODE,FILE,FOLDER) installs a text file with its paths moved to PREFIX.
place = sed -E 's,/usr/(s?bin/(gpu-mode|prologd)),$(PREFIX)/\1,' $(2) | \
	install -D -m $(1) /dev/stdin $(DESTDIR)$(3)/$(notdir $(2));
unit_dir := $(if $(filter /usr /usr/local,$(PREFIX)),$(PREFIX)/lib,/etc)/systemd/system

install: install-plugin install-programs

install-programs: $(out)/prologd
	install -D $(out)/prologd $(DESTDIR)$(PREFIX)/sbin/prologd
	install -D $(out)/gpu-mode $(DESTDIR)$(PREFIX)/bin/gpu-mode
	install -D $(out)/pam_gpu_mode.so $(DESTDIR)$(PREFIX)/libexec/gpu-mode/pam_gpu_mode.so
	@set -e; $(foreach file,$(wildcard packaging/hooks/*),$(call place,755,$(file),$(PREFIX)/libexec/gpu-mode))
	@set -e; $(foreach file,$(wildcard packaging/systemd/*),$(call place,644,$(file),$(unit_dir)))
	install -D -m 644 packaging/gpu-mode.bash $(DESTDIR)$(PREFIX)/share/bash-completion/completions/gpu-mode
	install -D -m 644 -t $(DESTDIR)$(PREFIX)/share/man/man1 packaging/man/gpu-mode.1
	install -D -m 644 -t $(DESTDIR)$(PREFIX)/share/man/man5 packaging/man/prologd.toml.5
	install -D -m 644 -t $(DESTDIR)$(PREFIX)/share/man/man8 packaging/man/prologd.8
	test -e $(DESTDIR)/etc/gpu-mode/prologd.toml || install -D -m 644 -t $(DESTDIR)/etc/gpu-mode config/prologd.toml
	test -e $(DESTDIR)/etc/logrotate.d/gpu-mode || \
		install -D -m 644 packaging/logrotate.conf $(DESTDIR)/etc/logrotate.d/gpu-mode

# Both are renamed into place, so that no sbatch or prolog ever finds half of one.
install-plugin: need-plugin-folder $(plugin) $(out)/prologd
	install -D $(out)/gpu-mode-helper $(DESTDIR)$(SLURM_PLUGIN_DIR)/gpu-mode-helper.new
	mv $(DESTDIR)$(SLURM_PLUGIN_DIR)/gpu-mode-helper.new $(DESTDIR)$(SLURM_PLUGIN_DIR)/gpu-mode-helper
	install -D $(plugin) $(DESTDIR)$(SLURM_PLUGIN_DIR)/gpu_mode.so.new
	mv $(DESTDIR)$(SLURM_PLUGIN_DIR)/gpu_mode.so.new $(DESTDIR)$(SLURM_PLUGIN_DIR)/gpu_mode.so
	install -D -m 644 -t $(DESTDIR)$(PREFIX)/share/gpu-mode config/gpu-mode.conf

DIST ?= dist
RELEASE ?= 1

rpm deb: %: need-plugin-folder need-library need-%-tools all
	GLIBC='$(GLIBC)' DIST='$(abspath $(DIST))' RELEASE='$(RELEASE)' SLURM_PREFIX='$(filter-out /usr,$(SLURM_PREFIX))' \
		SLURM_INCLUDE_DIR='$(abspath $(SLURM_INCLUDE_DIR))' SLURM_PLUGIN_DIR='$(SLURM_PLUGIN_DIR:/=)' packaging/$@/build.sh

clean:
	rm -rf $(CARGO_TARGET_DIR) dist

-include tests/tests.mk
