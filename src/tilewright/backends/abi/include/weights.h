/* Maps the file of weights, and checks that it is whole and this program's. This is C and C++. */

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { ABI_FILE_HEADER = 256 };

static int abi_check_header(int file, const char *path) {
  uint64_t words[4];
  struct stat facts;
  if (fstat(file, &facts) || !S_ISREG(facts.st_mode) ||
      read(file, words, sizeof words) != (ssize_t)sizeof words || memcmp(words, "TWWEIGHT", 8))
    return abi_fail(TILEWRIGHT_BAD_DATA, "%s is not a file of weights from `export`", path);
  if (words[1] != ABI_FILE_VERSION)
    return abi_fail(TILEWRIGHT_BAD_DATA, "%s has version %llu of the format, and the library %llu",
                    path, (unsigned long long)words[1], ABI_FILE_VERSION);
  if (words[2] != ABI_FILE_KEY)
    return abi_fail(TILEWRIGHT_BAD_DATA,
                    "%s was exported with another program, or with other options", path);
  if (words[3] != ABI_FILE_BYTES || (uint64_t)facts.st_size != ABI_FILE_BYTES)
    return abi_fail(TILEWRIGHT_BAD_DATA, "%s has %lld bytes and not %llu: copy it again", path,
                    (long long)facts.st_size, ABI_FILE_BYTES);
  return 0;
}

static int abi_map_weights(abi_state *state, const char *path) {
  const int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0) return abi_fail(TILEWRIGHT_BAD_ARGUMENT, "cannot open %s: %s", path, strerror(errno));
  const int code = abi_check_header(file, path);
  void *const data = code ? NULL : mmap(NULL, ABI_FILE_BYTES, PROT_READ, MAP_PRIVATE, file, 0);
  close(file);
  if (code) return code;
  if (data == MAP_FAILED) return abi_fail(TILEWRIGHT_NO_MEMORY, "cannot map %s", path);
  state->file = (char *)data;
#ifdef MADV_HUGEPAGE
  madvise(data, ABI_FILE_BYTES, MADV_HUGEPAGE);
#endif
  const uint64_t *const words = (const uint64_t *)data;
  uint64_t first = 0, second = 0;
  for (size_t at = ABI_FILE_HEADER / 8; at < ABI_FILE_BYTES / 8; at++) second += first += words[at];
  if (first == words[4] && second == words[5]) return 0;
  return abi_fail(TILEWRIGHT_BAD_DATA, "%s is damaged: its checksum is wrong", path);
}

/* `base` is where the device sees the file. */
static void abi_find_weights(abi_state *state, char *base, const tilewright_tensor *types, int count) {
  for (int at = 0; at < count; at++) {
    state->weights[at] = types[at];
    state->weights[at].data = abi_sections[at] ? base + abi_sections[at] : abi_nowhere;
  }
}
