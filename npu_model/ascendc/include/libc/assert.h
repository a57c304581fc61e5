// Stands in for the C library's header, since a kernel's assert may take a message too.
#undef assert
#ifdef NDEBUG
#define assert(...) ((void)0)
#else
#define assert ascendc_assert
#endif
