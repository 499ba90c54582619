// The one function that the binding looks up in the driver. It asks driver.py for all the others.
extern "C" {

void* (*find_function)(const char* name);

int cuGetProcAddress_v2(const char* name, void** function, int, unsigned long, int*) {
  *function = find_function(name);
  return 0;
}
}
