// Every source is compiled after this file, so none of its macros can reach in here. The names are
// reserved ones, so that no -D option does either. cuda_source.py reads what these spell out.
#pragma once

// The text that follows a source uses these, in case the source has redefined the usual words.
#define __cl_device __attribute__((device))
typedef char __cl_char;

template <class _Element, unsigned _IsPointer, unsigned _IsConst, unsigned _Alignment>
struct __cl_parameter {};

template <class _Type, bool = __is_enum(_Type)>
struct __cl_plain {
  typedef _Type __type;
};
template <class _Type>
struct __cl_plain<_Type, true> {
  typedef __underlying_type(_Type) __type;
};

// A type that is only declared has no alignment.
template <class _Type, class = void>
struct __cl_alignment {
  enum { __value = 1 };
};
template <class _Type>
struct __cl_alignment<_Type, decltype(void(sizeof(_Type)))> {
  enum { __value = __alignof__(_Type) };
};
template <>
struct __cl_alignment<void> {
  enum { __value = 1 };
};

template <class _Type, unsigned _IsConst>
struct __cl_pointer {
  typedef __cl_parameter<typename __cl_plain<_Type>::__type, 1, _IsConst,
                         __cl_alignment<_Type>::__value>
      __type;
};
template <class _Type>
struct __cl_of {
  typedef __cl_parameter<typename __cl_plain<_Type>::__type, 0, 0, 1> __type;
};
template <class _Type>
struct __cl_of<_Type*> : __cl_pointer<_Type, 0> {};
template <class _Type>
struct __cl_of<const _Type*> : __cl_pointer<_Type, 1> {};
template <class _Type>
struct __cl_of<volatile _Type*> : __cl_pointer<_Type, 0> {};
template <class _Type>
struct __cl_of<const volatile _Type*> : __cl_pointer<_Type, 1> {};

template <class... _Parameters>
struct __cl_list {};
template <class... _Types>
__host__ __device__ __cl_list<typename __cl_of<_Types>::__type...> __cl_describe(
    void (*)(_Types...));

// The symbol of an instance spells out each parameter, even for an extern "C" kernel.
template <unsigned _Position, class _List>
__cl_device char __cl_signature;

// nvcc cannot be asked for a kernel's symbol. That of an instance spells out the kernel's name.
template <unsigned _Position, class _Pointer, _Pointer _Kernel>
__cl_device char __cl_kernel;
