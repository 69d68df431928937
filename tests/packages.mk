# What the tests of building and packaging need beside the cluster's roots.

el8_glibc := $(GPU_MODE_TEST_CACHE)/el8-glibc

.PHONY: builder el8-glibc

builder: roots
	$(sudo) tests/cluster/builder.sh fetch $(GPU_MODE_TEST_CACHE)/builder

# conda-forge's sysroot is EL8's own build of glibc. Without micromamba, the test that runs on it is skipped.
el8-glibc: roots
	$(if $(shell command -v micromamba),test -e $(el8_glibc)/complete || { \
		$(sudo) rm -rf $(el8_glibc) && \
		$(sudo) micromamba create --quiet --yes --root-prefix $(el8_glibc)/downloads --prefix $(el8_glibc)/files \
			--override-channels --channel conda-forge sysroot_linux-$(subst x86_64,64,$(shell uname -m))=2.28 && \
		$(sudo) touch $(el8_glibc)/complete; })

test-e2e: builder el8-glibc
