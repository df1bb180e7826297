// NVRTC defines assert itself, and heeds -DNDEBUG. This heeds the source's own definition too.
#ifdef NDEBUG
#undef assert
#define assert(condition) ((void)0)
#endif
