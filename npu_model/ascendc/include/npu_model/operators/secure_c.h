// The bounds-checked C functions of securec.h.
#pragma once

#include <cstdarg>
#include <cstdio>
#include <cstring>

using errno_t = int;
#define EOK 0

inline errno_t memcpy_s(void* destination, size_t room, const void* source, size_t size) {
    if (!destination || !source || size > room) return -1;
    return std::memmove(destination, source, size), EOK;
}
inline errno_t memmove_s(void* destination, size_t room, const void* source, size_t size) {
    return memcpy_s(destination, room, source, size);
}
inline errno_t memset_s(void* destination, size_t room, int byte, size_t size) {
    if (!destination || size > room) return -1;
    return std::memset(destination, byte, size), EOK;
}
inline errno_t strcpy_s(char* destination, size_t room, const char* source) {
    return memcpy_s(destination, room, source, source ? std::strlen(source) + 1 : 0);
}
inline errno_t strcat_s(char* destination, size_t room, const char* source) {
    size_t used = destination ? strnlen(destination, room) : room;
    return used < room ? strcpy_s(destination + used, room - used, source) : -1;
}
inline int vsnprintf_s(char* destination, size_t room, size_t most, const char* format,
                       va_list values) {
    room = most < room ? most + 1 : room;
    int length = std::vsnprintf(destination, room, format, values);
    return static_cast<size_t>(length) < room ? length : -1;
}
template <class... Values>
int sprintf_s(char* destination, size_t room, const char* format, Values... values) {
    int length = std::snprintf(destination, room, format, values...);
    return static_cast<size_t>(length) < room ? length : -1;
}
template <class... Values>
int snprintf_s(char* destination, size_t room, size_t most, const char* format, Values... values) {
    return sprintf_s(destination, most < room ? most + 1 : room, format, values...);
}
