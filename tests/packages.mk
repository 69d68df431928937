# What the tests of building and packaging need beside the cluster's roots.

el8_glibc := $(GPU_MODE_TEST_CACHE)/el8-glibc

.PHONY: builder el8-glibc

builder: roots
	$(sudo) tests/cluster/builder.sh fetch $(GPU_MODE_TEST_CACHE)/builder

# conda-forge's sysroot is EL8's own build of glibc. Without micromamba, the test that runs on it is skipped.
el8-glibc: roots
	$(call from_conda_forge,$(el8_glibc),sysroot_linux-$(subst x86_64,64,$(shell uname -m))=2.28)

test-e2e: builder el8-glibc
