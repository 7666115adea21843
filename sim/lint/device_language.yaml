# What g++ accepts in a kernel and CANN's device compiler does not. device_language.py fills in $runtime.
# Constant expressions are exempt from the rules on numbers, because the compiler folds them first.
Checks: "-*,custom-*,misc-no-recursion,portability-restrict-system-includes"
WarningsAsErrors: "*"
HeaderFilterRegex: ".*"
CheckOptions:
  portability-restrict-system-includes.Includes: >-
    -*,kernel_operator.h,kernel_tiling/*,cstdint,stdint.h,cstddef,stddef.h,type_traits
CustomChecks:
  - Name: double
    Query: |
      let wide expr(hasType(hasCanonicalType(anyOf(asString("double"), asString("const double")))))
      match expr(wide, $runtime, unless(hasParent(wide))).bind("it")
    Diagnostic:
      - BindName: it
        Level: Warning
        Message: "the device has no double; give literals an F suffix"
  - Name: unsigned-float
    Query: |
      let natural expr(hasType(isUnsignedInteger()), unless(hasType(booleanType())))
      let real expr(hasType(hasCanonicalType(realFloatingPointType())))
      match castExpr(real, hasSourceExpression(expr(natural, $runtime))).bind("it")
      match castExpr(natural, hasSourceExpression(expr(real, $runtime))).bind("it")
      match binaryOperator(isAssignmentOperator(), hasLHS(natural), hasRHS(real)).bind("it")
      match cxxConstructExpr(hasDeclaration(cxxConstructorDecl(ofClass(hasName("::half")))), hasArgument(0, expr(natural, $runtime))).bind("it")
    Diagnostic:
      - BindName: it
        Level: Warning
        Message: "the device cannot convert between unsigned and floating types; go through a signed integer"
  - Name: bfloat16-cast
    Query: |
      match cxxConstructExpr(hasDeclaration(cxxConstructorDecl(ofClass(hasName("::bfloat16_t")), unless(isImplicit()))), hasArgument(0, $runtime)).bind("it")
    Diagnostic:
      - BindName: it
        Level: Warning
        Message: "the device cannot cast to bfloat16_t; use ToBfloat16"
  - Name: type-word
    Query: |
      match declaratorDecl(hasName("half")).bind("it")
    Diagnostic:
      - BindName: it
        Level: Warning
        Message: "some releases of the device compiler define half as a macro for a built-in type; choose another name"
  - Name: host-library
    Query: |
      let library functionDecl(anyOf(isInStdNamespace(), allOf(isExternC(), unless(isDefinition())), matchesName("^::__builtin_")), unless(hasName("__builtin_expect")))
      match callExpr(callee(library), unless(hasAncestor(parmVarDecl())), unless(hasAncestor(cxxMethodDecl(isImplicit())))).bind("it")
      match declaratorDecl(hasType(hasCanonicalType(hasDeclaration(cxxRecordDecl(isInStdNamespace()))))).bind("it")
    Diagnostic:
      - BindName: it
        Level: Warning
        Message: "the device has neither the C++ library nor libc and libm"
  - Name: host-function
    Query: |
      let host functionDecl(unless(anyOf(hasAttr("attr::Annotate"), isExpansionInSystemHeader(), isImplicit(), isDefaulted(), cxxMethodDecl(ofClass(isLambda())))))
      match invocation(hasDeclaration(host), hasAncestor(functionDecl(hasAttr("attr::Annotate")))).bind("it")
    Diagnostic:
      - BindName: it
        Level: Warning
        Message: "device code calls a function that is not marked __aicore__"
  - Name: run-time-support
    Query: |
      match stmt(anyOf(cxxNewExpr(), cxxDeleteExpr(), cxxThrowExpr(), cxxTryStmt(), cxxDynamicCastExpr())).bind("it")
      match cxxMethodDecl(isVirtual()).bind("it")
    Diagnostic:
      - BindName: it
        Level: Warning
        Message: "the device has no heap, exceptions or virtual functions"
